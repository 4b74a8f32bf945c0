//! Where a job's vectors lie in one buffer, each between guard zones that show a stray write.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use itertools::Itertools;

use super::{Job, Output};
use crate::files::Bytes;
use crate::quant::Format;
use crate::step::{Operand, Step, seeded};

/// The bits that y and the guard zones hold before a run: a NaN that no arithmetic produces.
pub const POISON: u32 = 0xffff_ffff;

/// Both in 32-bit words. Vectors are aligned to 256 bytes, which is as much as any back end needs.
const GUARD: usize = 256;
const ALIGNMENT: usize = 64;

/// A range of the buffer's 32-bit words.
pub type Words = Range<usize>;

#[derive(Default)]
pub struct VectorLayout {
    /// Where each result lies. Results with memory of their own come before x, so that they can be
    /// filled with `POISON` without touching x.
    pub ys: Vec<Words>,
    pub x: Words,
    /// Each product's input: the start of x, a vector that a norm turns into x, or an earlier y.
    pub inputs: Vec<Words>,
    pub len: usize,
    /// Where every operand lies, except the weights.
    places: HashMap<Operand, Words>,
    /// The format of each result.
    formats: Vec<&'static Format>,
    /// The guard zones, each with the product that is blamed for a write to it.
    guards: Vec<(usize, Words)>,
    constants: Vec<Constant>,
}

/// An operand whose values are given, and which every run starts from.
struct Constant {
    product: usize,
    at: Words,
    values: Bytes,
}

impl VectorLayout {
    /// Lays out the job's vectors for a kernel that fuses nothing.
    pub fn new(job: &Job) -> Result<Self> {
        Self::of_steps(job, &job.steps(&[]))
    }

    pub fn of_steps(job: &Job, steps: &[Step]) -> Result<Self> {
        let mut layout = Self::default();
        let mixers = job.mixers.iter().map(|mixer| &mixer.step);
        // Caches and states have their own buffers, so they and the results in them get empty ranges.
        let carried = mixers.clone().flat_map(Step::carried);
        (layout.places).extend(carried.map(|operand| (operand.clone(), 0..0)));
        let steps = Vec::from_iter(steps.iter().chain(mixers));
        let results = Vec::from_iter(steps.iter().flat_map(|step| step.results()));
        for (index, result) in results.iter().enumerate() {
            if result.operand.result().is_some() {
                layout.place(job, index, result.operand);
            }
        }
        layout.x = layout.reserve(0, job.x_len());
        for step in steps {
            step.map(&mut |operand| layout.place(job, step.own_products().start, operand));
            for matrix in step.attention.hadamard_matrices() {
                layout.place(job, 0, matrix);
            }
            for product in &job.products[step.own_products()] {
                let (x, len) = (layout.at(&step.x), product.shape.x_len());
                ensure!(
                    len <= x.len(),
                    "a chained product needs a longer y before it"
                );
                layout.inputs.push(x.start..x.start + len);
            }
        }
        for result in &results {
            let (start, words) = (layout.at(result.operand).start, &result.words);
            layout
                .ys
                .push(match layout.at(result.operand.whole().0).is_empty() {
                    true => 0..0,
                    false => start + words.start..start + words.end,
                });
            layout.formats.push(result.format);
        }
        Ok(layout)
    }

    /// Where an operand lies. The range is empty for weights and for null operands.
    pub fn at(&self, operand: &Operand) -> Words {
        self.places.get(operand).cloned().unwrap_or_default()
    }

    /// Reserves memory for an operand that `product` uses, unless the operand already has some.
    fn place(&mut self, job: &Job, product: usize, operand: &Operand) {
        if self.places.contains_key(operand) {
            return;
        }
        let at = match *operand {
            Operand::None | Operand::Weights(_) => return,
            Operand::X { len } => self.x.start..self.x.start + len,
            Operand::Unnormed { len, .. }
            | Operand::Y { len, .. }
            | Operand::Quantized { len, .. } => self.reserve(product, len),
            Operand::Chosen(of) => self.share(product, &job.products[of].chosen),
            Operand::Logits { product: of, tied } => self.share(
                product,
                cast_slice(&seeded::logits(&job.products[of], tied)),
            ),
            Operand::Given(ref given) => self.give(product, given.bytes.clone()),
            Operand::Part { ref of, first } => {
                self.place(job, product, of);
                self.at(of).start + first..self.at(of).end
            }
        };
        self.places.insert(operand.clone(), at);
    }

    /// Appends a vector of `len` words that `product` uses.
    pub fn reserve(&mut self, product: usize, len: usize) -> Words {
        let (before, start) = (self.len, self.len + GUARD);
        self.len = (start + len + GUARD).next_multiple_of(ALIGNMENT);
        self.guards
            .extend([(product, before..start), (product, start + len..self.len)]);
        start..start + len
    }

    /// Appends a vector that holds `values`. A kernel may overwrite only the parts that are also a y.
    fn give(&mut self, product: usize, values: Bytes) -> Words {
        let at = self.reserve(product, values.len() / 4);
        self.constants.push(Constant {
            product,
            at: at.clone(),
            values,
        });
        at
    }

    /// Appends a vector that holds `values`, or reuses an equal vector. Reuse keeps the values in
    /// the cache, where an earlier launch would have left them in real decode.
    fn share(&mut self, product: usize, values: &[u32]) -> Words {
        let values: &[u8] = cast_slice(values);
        match self
            .constants
            .iter()
            .find(|constant| *constant.values == *values)
        {
            Some(constant) => constant.at.clone(),
            None => self.give(product, values.to_vec().into()),
        }
    }

    /// Whether any y overwrites an input in place, so that a second pass would start from other values.
    pub fn overwrites_operands(&self) -> bool {
        self.ys.iter().any(|y| y.start >= self.x.start)
    }

    /// The buffer before a run: x and the other operands, and poison everywhere else.
    pub fn image(&self, x: &[f32]) -> Vec<u32> {
        let mut words = vec![POISON; self.len];
        words[self.x.start..][..x.len()].copy_from_slice(cast_slice(x));
        for (operand, at) in &self.places {
            if let Operand::Unnormed { len, cols } = *operand {
                words[at.clone()]
                    .copy_from_slice(cast_slice(&seeded::before_norm(&x[..len], cols)));
            }
        }
        for constant in &self.constants {
            cast_slice_mut(&mut words[constant.at.clone()]).copy_from_slice(&constant.values);
        }
        words
    }

    /// Decodes the results that a run left in the buffer, and looks for stray writes.
    pub fn output(&self, words: &[u32]) -> Output {
        let floats = |(y, format): (&Words, &&Format)| {
            let mut values = vec![0.0; 4 * y.len() / format.block_bytes * format.block_len];
            format.decode(cast_slice(&words[y.clone()]), &mut values);
            values
        };
        let touched = self
            .guards
            .iter()
            .find(|(_, zone)| is_written(&words[zone.clone()]));
        let changed = self.constants.iter().find(|constant| {
            // Compare only the parts of the constant that no result overwrites.
            let within = self.ys.iter().filter(|y| constant.at.contains(&y.start));
            let (Words { start, end }, mut from) = (constant.at.clone(), constant.at.start);
            let ends = within
                .map(|y| (y.start, y.end))
                .sorted()
                .chain([(end, end)]);
            ends.into_iter().any(|(to, next)| {
                let from = std::mem::replace(&mut from, next).min(to);
                let before = &constant.values[4 * (from - start)..4 * (to - start)];
                before != cast_slice::<u32, u8>(&words[from..to])
            })
        });
        let changed = changed.map(|constant| constant.product);
        Output {
            y: self.ys.iter().zip(&self.formats).map(floats).collect(),
            overrun: touched.map(|&(product, _)| product).or(changed),
        }
    }
}

pub fn is_written(words: &[u32]) -> bool {
    words.iter().any(|&word| word != POISON)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::Q8_0;
    use crate::record::Clock;
    use crate::step::{Product, Shape};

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

    #[test]
    fn an_operand_may_change_only_where_it_is_y() {
        let product = Product::generated(Shape::dense(&Q8_0, 3, 32), 0);
        let job = Job::cold(vec![product], Clock::Host);
        let step = Step::products(0, &[job.products[0].shape]).plus(None);
        for (step, blamed) in [(step.clone(), Some(0)), (step.in_place(), None)] {
            let layout = VectorLayout::of_steps(&job, std::slice::from_ref(&step)).unwrap();
            let mut words = layout.image(&[0.0; 32]);
            assert_eq!(layout.output(&words).overrun, None);
            words[layout.at(&step.after[0].operand).start] = 0;
            assert_eq!(layout.output(&words).overrun, blamed);
            assert_eq!(layout.overwrites_operands(), blamed.is_none());
        }
    }
}
