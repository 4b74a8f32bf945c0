//! Where a job's vectors lie in one buffer, each between guard zones that show a stray write.

use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::{Pod, cast_slice};

use super::{Job, Output};
use crate::step::{GROUP, Step, Vector, seeded};

/// The bits that y and the guard zones hold before a run: a NaN that no arithmetic produces.
pub const POISON: u32 = 0xffff_ffff;

/// In words. Every vector starts 256 bytes aligned, which is as much as any back end asks.
const GUARD: usize = 256;
const ALIGNMENT: usize = 64;

/// A stretch of the buffer's 32-bit words.
pub type Words = Range<usize>;

#[derive(Default)]
pub struct VectorLayout {
    /// Each product's y. They come before x, so that they can be poisoned without it.
    pub ys: Vec<Words>,
    pub x: Words,
    /// What each product reads: the start of x, the same before a norm, or an earlier y.
    pub inputs: Vec<Words>,
    /// For each step.
    pub operands: Vec<Operands>,
    pub len: usize,
    /// Each with the product that is blamed for a write to it.
    guards: Vec<(usize, Words)>,
    constants: Vec<Constant>,
    /// For each length, x as it is before a norm.
    unnormed: Vec<Words>,
}

/// What a step reads besides weights and its input.
pub struct Operands {
    pub norm: Option<Words>,
    pub scales: [Option<Words>; GROUP],
    pub biases: [Option<Words>; GROUP],
    pub residual: Option<Words>,
    /// The list of experts, and their weights if they are summed; or else the router's logits.
    pub chosen: Option<Words>,
    pub weights: Option<Words>,
    pub logits: Option<Words>,
}

/// Values that every run starts from.
struct Constant {
    product: usize,
    at: Words,
    values: Vec<u32>,
}

impl VectorLayout {
    /// For a kernel that fuses nothing.
    pub fn new(job: &Job) -> Result<Self> {
        Self::of_steps(job, &job.steps(&[]))
    }

    pub fn of_steps(job: &Job, steps: &[Step]) -> Result<Self> {
        let mut layout = Self::default();
        for step in steps {
            for product in step.products.clone() {
                let y = layout.reserve(product, step.y_len(product, job.products[product].shape));
                layout.ys.push(y);
            }
        }
        layout.x = layout.reserve(0, job.x_len());
        for step in steps {
            for product in step.products.clone() {
                let input = layout.input(step, job.products[product].shape.x_len())?;
                layout.inputs.push(input);
            }
            let operands = layout.operands_of(job, step);
            let home = match step.overwrites {
                Some(Vector::X) => Some(&layout.inputs[0]),
                other => other.and(operands.residual.as_ref()),
            };
            if let Some(home) = home {
                assert_eq!(home.len(), layout.ys[step.last()].len());
                layout.ys[step.last()] = home.clone();
            }
            layout.operands.push(operands);
        }
        Ok(layout)
    }

    fn input(&mut self, step: &Step, len: usize) -> Result<Words> {
        let source = match step.input {
            Vector::Y(product) => &self.ys[product],
            _ if !step.norm => &self.x,
            _ => {
                if self.unnormed.iter().all(|x| x.len() != len) {
                    let x = self.reserve(step.products.start, len);
                    self.unnormed.push(x);
                }
                let found = self.unnormed.iter().find(|x| x.len() == len);
                found.expect("it is reserved")
            }
        };
        ensure!(
            len <= source.len(),
            "a chained product needs a longer y before it"
        );
        Ok(source.start..source.start + len)
    }

    /// As in decode, each step has norm weights, scales and biases of its own. What an earlier launch would
    /// have left in the cache is shared.
    fn operands_of(&mut self, job: &Job, step: &Step) -> Operands {
        let index = step.products.start;
        let (first, y_len) = (&job.products[index], self.ys[step.last()].len());
        let listed = first.shape.experts.is_some() && step.routing.is_none();
        let scales = |i: usize| seeded::scales(index + i, job.products[index + i].shape);
        let bias = |i: usize| seeded::bias(index + i, job.products[index + i].shape);
        Operands {
            norm: (step.norm).then(|| self.give(index, &seeded::norm_weights(first.shape.cols))),
            scales: std::array::from_fn(|i| {
                step.scales[i].then(|| self.give(index + i, &scales(i)))
            }),
            biases: std::array::from_fn(|i| step.biases[i].then(|| self.give(index + i, &bias(i)))),
            residual: step.residual.map(|residual| match residual {
                Vector::X => self.inputs[0].clone(),
                Vector::Y(product) => self.ys[product].clone(),
                Vector::Seeded => self.share(index, &seeded::residual(y_len)),
            }),
            chosen: listed.then(|| self.share(index, &first.chosen)),
            weights: (listed && step.sum)
                .then(|| self.share(index, &seeded::expert_weights(first.shape.used()))),
            logits: step.routing.map(|routing| match routing.logits {
                Vector::Y(router) => self.ys[router].clone(),
                _ => self.share(index, &seeded::logits(first, routing.tied)),
            }),
        }
    }

    /// Appends a vector of `len` words that `product` uses.
    pub fn reserve(&mut self, product: usize, len: usize) -> Words {
        let (before, start) = (self.len, self.len + GUARD);
        self.len = (start + len + GUARD).next_multiple_of(ALIGNMENT);
        self.guards
            .extend([(product, before..start), (product, start + len..self.len)]);
        start..start + len
    }

    /// Appends a vector that holds `values`. Only the part that is a y may be written to.
    pub fn give<T: Pod>(&mut self, product: usize, values: &[T]) -> Words {
        let values: Vec<u32> = bytemuck::pod_collect_to_vec(values);
        let at = self.reserve(product, values.len());
        self.constants.push(Constant {
            product,
            at: at.clone(),
            values,
        });
        at
    }

    /// The same, unless a vector holds them already.
    fn share<T: Pod>(&mut self, product: usize, values: &[T]) -> Words {
        let same = |constant: &&Constant| constant.values == cast_slice::<T, u32>(values);
        match self.constants.iter().find(same) {
            Some(constant) => constant.at.clone(),
            None => self.give(product, values),
        }
    }

    /// Whether a y lies in an operand, so that a second pass would not start as the first did.
    pub fn overwrites_operands(&self) -> bool {
        self.ys.iter().any(|y| y.start >= self.x.start)
    }

    /// The buffer before a run: x and the other operands, and poison everywhere else.
    pub fn image(&self, x: &[f32]) -> Vec<u32> {
        let mut words = vec![POISON; self.len];
        words[self.x.start..][..x.len()].copy_from_slice(cast_slice(x));
        for at in &self.unnormed {
            words[at.clone()].copy_from_slice(cast_slice(&seeded::before_norm(&x[..at.len()])));
        }
        for constant in &self.constants {
            words[constant.at.clone()].copy_from_slice(&constant.values);
        }
        words
    }

    /// What a run left in the buffer.
    pub fn output(&self, words: &[u32]) -> Output {
        let floats = |y: &Words| cast_slice(&words[y.clone()]).to_vec();
        let touched = self
            .guards
            .iter()
            .find(|(_, zone)| is_written(&words[zone.clone()]));
        let changed = self.constants.iter().find(|constant| {
            let is_y = |index: usize| self.ys.iter().any(|y| y.contains(&index));
            let mut pairs = constant.at.clone().zip(&constant.values);
            pairs.any(|(index, &value)| words[index] != value && !is_y(index))
        });
        let changed = changed.map(|constant| constant.product);
        Output {
            y: self.ys.iter().map(floats).collect(),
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

    #[test]
    fn an_operand_may_change_only_where_it_is_y() {
        let product = Product::generated(Shape::dense(&Q8_0, 3, 32), 0);
        let job = Job::cold(vec![product], Clock::Host);
        for (overwrites, blamed) in [(None, Some(0)), (Some(Vector::Seeded), None)] {
            let step = Step {
                residual: Some(Vector::Seeded),
                overwrites,
                ..Step::bare(0..1)
            };
            let layout = VectorLayout::of_steps(&job, &[step]).unwrap();
            let mut words = layout.image(&[0.0; 32]);
            assert_eq!(layout.output(&words).overrun, None);
            words[layout.operands[0].residual.clone().unwrap().start] = 0;
            assert_eq!(layout.output(&words).overrun, blamed);
            assert_eq!(layout.overwrites_operands(), blamed.is_none());
        }
    }
}
