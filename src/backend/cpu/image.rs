//! A job's weights in one layout, resident on huge pages, with a copy for each pass of a sample.

use std::cell::{Ref, RefCell};
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;

use super::cache::{self, LINE};
use super::layout::Layout;
use super::machine::Machine;
use super::pages::Pages;
use crate::backend::cold::{HOST_GAP, Ring};
use crate::record::Cache;
use crate::step::Product;
use crate::support::distinct;

pub struct Image {
    machine: Rc<Machine>,
    /// For each product, where its chosen matrices lie within a copy.
    places: Vec<Range<usize>>,
    /// The distance in bytes from one copy to the next.
    stride: usize,
    most_copies: usize,
    /// `None` only while the image is being dropped.
    copies: RefCell<Option<Copies>>,
}

struct Copies {
    pages: Pages,
    count: usize,
}

impl Image {
    /// Lays out one copy of each product that has a layout.
    pub fn new(
        machine: &Rc<Machine>,
        products: &[Product],
        layouts: &[Option<Layout>],
    ) -> Result<Self> {
        let mut end = 0usize;
        let place = |(product, layout): (&Product, &Option<Layout>)| {
            let start = end.next_multiple_of(LINE);
            end = start + layout.map_or(0, |layout| layout.read_bytes(product));
            start..end
        };
        let places: Vec<_> = products.iter().zip(layouts).map(place).collect();
        let stride = end.next_multiple_of(LINE) + HOST_GAP;
        // Flushing costs no more than the sample itself, so a short ring is enough. No sample reads a
        // copy twice, and the copies take no more memory than `cold_bytes` unless a single one does.
        let shapes = Vec::from_iter(products.iter().map(|product| product.shape));
        let most = machine.cold_bytes() / stride;
        let most_copies = Ring::new(Cache::Cold, &shapes, machine.cache_bytes, most).copies;
        let mut pages = machine.take_pages(most_copies * stride)?;
        pages.grow(stride)?;
        for ((product, layout), place) in products.iter().zip(layouts).zip(&places) {
            let Some(layout) = layout else { continue };
            let group_bytes = layout.group_bytes(product.shape);
            let matrices = distinct(product.chosen.iter().copied());
            machine
                .pool()
                .fill(&mut pages[place.clone()], group_bytes, |first, part| {
                    for (index, group) in (first..).zip(part.chunks_exact_mut(group_bytes)) {
                        layout.write_group(product, &matrices, index, group);
                    }
                    cache::flush(part);
                })?;
        }
        Ok(Self {
            machine: Rc::clone(machine),
            places,
            stride,
            most_copies,
            copies: RefCell::new(Some(Copies { pages, count: 1 })),
        })
    }

    /// Makes copies until there are `wanted` or room runs out. Returns how many exist, up to `wanted`.
    pub fn multiply(&self, wanted: usize) -> Result<usize> {
        let mut copies = self.copies.borrow_mut();
        let Copies { pages, count } = copies.as_mut().expect("not dropped");
        let mut wanted = wanted.min(self.most_copies);
        while wanted > *count && pages.grow(wanted * self.stride).is_err() {
            wanted = count.midpoint(wanted);
        }
        if wanted > *count {
            let stride = self.stride;
            let (old, new) = pages[..wanted * stride].split_at_mut(*count * stride);
            let weights = &old[..stride - HOST_GAP];
            self.machine.pool().fill(new, stride, |_, part| {
                for copy in part.chunks_exact_mut(stride) {
                    copy[..weights.len()].copy_from_slice(weights);
                    cache::flush(&copy[..weights.len()]);
                }
            })?;
            *count = wanted;
        }
        Ok(wanted)
    }

    /// All the copies.
    pub fn bytes(&self) -> Ref<'_, [u8]> {
        Ref::map(self.copies.borrow(), |copies| {
            &copies.as_ref().expect("not dropped").pages[..]
        })
    }

    /// Where a product's weights lie in [`Self::bytes`].
    pub fn place(&self, product: usize, copy: usize) -> Range<usize> {
        let (place, start) = (&self.places[product], copy * self.stride);
        start + place.start..start + place.end
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        if let Some(copies) = self.copies.take() {
            self.machine.return_pages(copies.pages);
        }
    }
}
