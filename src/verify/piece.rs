//! A piece of a layer for `qgemv check`: fused steps, with weights and inputs that suit them.

use std::sync::Arc;

use super::evaluate::ranking;
use super::{Input, Task, Trial};
use crate::backend::{Job, Precision};
use crate::quant::{Format, SPREAD};
use crate::record::Clock;
use crate::step::{ExpertUse, Kind, Mixer, NO_EXPERT, Operand, Product, Shape, Step};
use crate::support::substream;

/// The usual root mean square of [`Input::exact`].
const EXACT_X_RMS: f32 = 6.6;

/// The least gap between the last chosen expert's logit and the next. No correct router errs so far.
const LEAST_MARGIN: f64 = 0.2;

/// Cases, each with its name.
pub type Named = Vec<(&'static str, Piece)>;

/// Steps, and the shapes of their products.
#[derive(Clone, Default)]
pub struct Piece {
    shapes: Vec<Shape>,
    pub steps: Vec<Step>,
    /// A slot in the list of experts that has the id -1.
    pub unused_slot: Option<usize>,
    /// A last step, which reads the ys of all products. Its caches are made only when a trial is.
    mixer: Option<Arc<dyn Mixer>>,
    /// Too slow for `--quick`.
    pub large: bool,
    /// Whether ggml's allocator places the nodes. Such a piece is only for builds of llama.cpp.
    pub reuses_memory: bool,
}

impl Piece {
    /// A piece with one step: the products of `shapes`, to which `change` adds operations.
    pub fn new(shapes: &[Shape], change: impl FnOnce(Step) -> Step) -> Self {
        Self::default().then(shapes, change)
    }

    pub fn then(mut self, shapes: &[Shape], change: impl FnOnce(Step) -> Step) -> Self {
        self.steps
            .push(change(Step::products(self.shapes.len(), shapes)));
        self.shapes.extend(shapes);
        self
    }

    /// A mixer after the products that give its inputs. Each product makes the values of all tokens
    /// from one x, since a batch of products may round and so loosen the bounds.
    pub fn mixing(format: &'static Format, mixer: impl Mixer + 'static) -> Self {
        let shape = |rows| Shape::dense(format, rows, format.block_len.max(64));
        let shapes = Vec::from_iter(mixer.inputs().into_iter().map(shape));
        Self {
            mixer: Some(Arc::new(mixer)),
            ..Self::new(&shapes, |step| step)
        }
    }

    /// The y of the piece's last step of products.
    pub fn y(&self) -> Operand {
        self.steps[self.steps.len() - 1].y().clone()
    }

    pub fn mixer_kind(&self) -> Option<Kind> {
        Some(self.mixer.as_ref()?.kind())
    }

    pub fn has_mixer(&self) -> bool {
        self.mixer.is_some()
    }

    pub fn has_experts(&self) -> bool {
        self.shapes.iter().any(Shape::is_routed)
    }

    /// The formats of each step's matrices, and also each format alone, as a kernel is first asked
    /// for that.
    pub fn launches(&self) -> Vec<Vec<&'static Format>> {
        let formats = Vec::from_iter(self.shapes.iter().map(|shape| shape.format));
        let steps = self.steps.iter().map(|step| &formats[step.own_products()]);
        let all = steps.filter(|own| !own.is_empty()).chain(formats.chunks(1));
        all.map(<[_]>::to_vec).collect()
    }

    pub fn trial(&self, seed: u64) -> Trial {
        let routed = self.steps.iter().any(|step| step.router().is_some());
        let has_softmax = routed || self.has_mixer();
        let generated = |(index, &shape): (usize, &Shape)| {
            let mut weights = vec![0; shape.stored_bytes()];
            // The spread that gives results of about 1. Larger ones would leave one expert, or one
            // position, with all of a softmax.
            let unit = (EXACT_X_RMS * (shape.cols as f32).sqrt()).recip();
            let spread = match shape.experts {
                None if has_softmax => unit,
                Some(ExpertUse { own_x: false, .. }) if routed => unit / 8.0,
                // Down's x is so small that its scale times a usual weight scale would be subnormal
                // in f16.
                Some(_) if routed => 8.0 * SPREAD,
                _ => SPREAD,
            };
            (shape.format).fill(&mut weights, spread, substream(seed, index as u64));
            // With one seed, all products choose the same experts.
            let mut product = Product::new(shape, weights.into(), seed);
            if let Operand::Logits { tied: true, .. } = self.steps[0].experts.logits {
                // Choose ascending experts that stop short of the last, so that each has a tie to win.
                let apart = shape.stored() / (shape.used() + 1);
                product.chosen = Vec::from_iter((1..=shape.used()).map(|i| (i * apart) as u32));
            }
            if let Some(slot) = self.unused_slot {
                product.chosen[slot] = NO_EXPERT;
            }
            product
        };
        let products: Vec<Product> = self.shapes.iter().enumerate().map(generated).collect();

        let len = self.shapes.iter().map(Shape::x_len).max().unwrap_or(0);
        let seeds = (0..).map(|index| substream(seed, index));
        let inputs = if has_softmax {
            // A softmax magnifies errors, and only the exact x leaves bounds that mean something.
            let clear = |x: &Input| !routed || self.margin(&products, x) > LEAST_MARGIN;
            let exact = seeds.map(|seed| Input::exact(len, seed));
            exact.filter(clear).take(2).collect()
        } else if self.steps.iter().all(Step::is_direct) {
            Input::pair(len, substream(seed, 0)).into()
        } else {
            seeds.take(4).map(|seed| Input::normal(len, seed)).collect()
        };
        let mut job = Job::cold(products, Clock::Host);
        job.required.clone_from(&self.steps);
        job.reuses_memory = self.reuses_memory;
        if let Some(mixer) = &self.mixer {
            let ys = Vec::from_iter(self.steps[0].matrices.iter().map(|own| own.y.clone()));
            job.required.push(mixer.step(&ys));
        }
        (job, inputs)
    }

    /// In a routed block, how far the last chosen expert is ahead of the first that is left out.
    fn margin(&self, products: &[Product], input: &Input) -> f64 {
        let task = Task {
            products,
            steps: &self.steps,
            precisions: &[Precision::F32],
            input,
            references: vec![None],
        };
        let logits = task.evaluate(&self.steps[0], &[], &[]).remove(0).rows;
        let logits = Vec::from_iter(logits.iter().map(|logit| logit.value));
        let (ranking, used) = (ranking(&logits), products[1].shape.used());
        logits[ranking[used - 1]] - logits[ranking[used]]
    }
}
