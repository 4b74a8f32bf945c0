//! Where a job's x and ys lie in one buffer, each between guard zones that show a stray write.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::{Job, Output};

/// The bits that y and the guard zones hold before a run: a NaN that no arithmetic produces.
pub const POISON: u32 = 0xffff_ffff;

/// In words. Every vector starts 256 bytes aligned, which is as much as any back end asks.
const GUARD: usize = 256;
const ALIGNMENT: usize = 64;

/// All ranges count the buffer's 32-bit words.
#[derive(Default)]
pub struct VectorLayout {
    /// Each product's y. They come first, so that they can be poisoned without x.
    pub ys: Vec<Range<usize>>,
    pub x: Range<usize>,
    /// What each product reads: the start of x, or in a chain of the y before it.
    pub inputs: Vec<Range<usize>>,
    pub len: usize,
    /// Each with the product that is blamed for a write to it.
    guards: Vec<(usize, Range<usize>)>,
}

impl VectorLayout {
    pub fn new(job: &Job) -> Result<Self> {
        let mut layout = Self::default();
        for (product, shape) in job.shapes().enumerate() {
            let y = layout.reserve(product, shape.y_len());
            layout.ys.push(y);
        }
        layout.x = layout.reserve(0, job.x_len());
        for (product, shape) in job.shapes().enumerate() {
            let before = product.checked_sub(1).filter(|_| job.chained);
            let source = before.map_or(&layout.x, |before| &layout.ys[before]);
            ensure!(
                shape.x_len() <= source.len(),
                "a chained product needs a longer y before it"
            );
            layout
                .inputs
                .push(source.start..source.start + shape.x_len());
        }
        Ok(layout)
    }

    /// Appends a vector of `len` words that `product` uses.
    pub fn reserve(&mut self, product: usize, len: usize) -> Range<usize> {
        let (before, start) = (self.len, self.len + GUARD);
        self.len = (start + len + GUARD).next_multiple_of(ALIGNMENT);
        self.guards
            .extend([(product, before..start), (product, start + len..self.len)]);
        start..start + len
    }

    /// What a run left in the buffer.
    pub fn output(&self, words: &[u32]) -> Output {
        let floats = |y: &Range<usize>| bytemuck::cast_slice(&words[y.clone()]).to_vec();
        let touched = self
            .guards
            .iter()
            .find(|(_, zone)| is_written(&words[zone.clone()]));
        Output {
            y: self.ys.iter().map(floats).collect(),
            overrun: touched.map(|&(product, _)| product),
        }
    }
}

pub fn is_written(words: &[u32]) -> bool {
    words.iter().any(|&word| word != POISON)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matrix::{Product, Shape};
    use crate::quant::Q8_0;
    use crate::record::Clock;

    #[test]
    fn a_write_to_any_word_outside_the_vectors_is_blamed_on_the_nearest() {
        let products = [33, 64].map(|rows| Product::generated(Shape::dense(&Q8_0, rows, 32), 0));
        let layout = VectorLayout::new(&Job::cold(products.to_vec(), Clock::Host)).unwrap();
        let vectors = [(0, &layout.ys[0]), (1, &layout.ys[1]), (0, &layout.x)];
        for index in 0..layout.len {
            let mut words = vec![POISON; layout.len];
            words[index] = 0;
            let (product, nearest) = vectors
                .iter()
                .rfind(|(_, v)| v.start <= index + GUARD)
                .unwrap();
            let blamed = (!nearest.contains(&index)).then_some(*product);
            assert_eq!(layout.output(&words).overrun, blamed, "word {index}");
        }
    }
}
