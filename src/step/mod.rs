//! One launch of decode: products of one input with the vector operations around them, attention,
//! a recurrent update, or vector operations alone.
//!
//! [`Step`] and its parts are made from `kernels/step.h`, which documents each field and which the
//! patch includes. Where C++ has an address, a `Step` has an [`Operand`], and [`Step::map`] turns
//! those into a device's addresses. `verify` evaluates a step in f64, the CUDA back end launches it,
//! and the ggml back end makes the nodes of it that llama.cpp would.

mod attention_layer;
mod delta_layer;
mod fusion;
mod list;
mod mixers;
mod node;
mod operand;
mod product;
mod products;
pub mod seeded;
mod vector_run;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::LazyLock;

use crate::quant::{F32, Format};
use crate::support::distinct;

pub use attention_layer::{AttentionLayer, Cells, Inputs};
pub use delta_layer::DeltaLayer;
pub use fusion::{Fusion, fuse, mark_early};
pub use header::*;
pub use mixers::{Mixer, hadamard_matrix, transform};
pub use node::{Node, Source};
pub use operand::Operand;
pub use product::{ExpertUse, Link, NO_EXPERT, Place, Product, Shape};
pub use vector_run::{VectorRun, With};

mod header {
    use bytemuck::{Pod, Zeroable};
    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Serialize};

    use super::list::List;
    use super::operand::Operand;

    include!(concat!(env!("OUT_DIR"), "/step.rs"));
}

/// Where a step stores one of its results. A job's results are numbered through all of its steps,
/// and the steps of products come first, so a product's result has the product's number.
pub struct Stored<'a> {
    pub operand: &'a Operand,
    /// The range of the operand's 32-bit words that the result occupies.
    pub words: Range<usize>,
    pub format: &'static Format,
}

impl Kind {
    /// The name of this kind in a row's `role` column and in a kernel file's `qgemv-step` line.
    pub fn role(self) -> &'static str {
        match self {
            Self::Products => "products",
            Self::Attention => "attention",
            Self::Recurrence => "state",
            Self::Vectors => "vectors",
        }
    }
}

impl Step {
    /// The whole caches or states that the step carries from token to token, and the weights of its
    /// operations on vectors, which must be as cold.
    pub fn carried(&self) -> Vec<&Operand> {
        let (a, r) = (&self.attention, &self.recurrence);
        let all = [&a.keys.rows, &a.values.rows, &r.state.after, &r.past.after];
        let used =
            (all.into_iter().chain(self.vectors.weights())).filter(|operand| operand.is_some());
        distinct(used.map(|operand| operand.whole().0))
    }

    /// The same mixer, with a y that is the job's result number `index`.
    pub fn numbered(mut self, index: usize) -> Self {
        let last = self
            .vectors
            .actions
            .last_mut()
            .map(|store| &mut store.values);
        for y in [&mut self.attention.y, &mut self.recurrence.y]
            .into_iter()
            .chain(last)
        {
            if let Operand::Y { len, .. } = *y {
                *y = Operand::Y { index, len };
            }
        }
        self
    }

    /// A hash that is equal for two mixer steps if they differ only in where their y goes.
    pub fn form(&self) -> u64 {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let own = self.clone().numbered(0);
        hasher.hash_one(own.map(&mut |operand| hasher.hash_one(operand)).words())
    }

    /// The step's results, in order. A gate matrix's result is empty. After y, attention has each
    /// token's new row of keys and then of values, and a recurrent update has its rows of state and
    /// then of past inputs.
    pub fn results(&self) -> Vec<Stored<'_>> {
        let whole = |operand| Stored {
            operand,
            words: 0..Operand::len(operand),
            format: &F32,
        };
        let (a, r) = (&self.attention, &self.recurrence);
        match self.kind {
            Kind::Products => self.matrices.iter().map(|each| whole(&each.y)).collect(),
            Kind::Attention => [whole(&a.y)].into_iter().chain(a.written()).collect(),
            Kind::Recurrence => [whole(&r.y)].into_iter().chain(r.written()).collect(),
            Kind::Vectors => {
                let stores = self
                    .vectors
                    .actions
                    .iter()
                    .filter(|own| own.verb == Verb::Store);
                stores.map(|own| whole(&own.values)).collect()
            }
        }
    }

    /// The operands that earlier launches write in decode. A kernel may read them only after it has
    /// waited for the previous launch.
    pub fn awaited(&self) -> Vec<&Operand> {
        let (a, r) = (&self.attention, &self.recurrence);
        let mut all = vec![&self.x, &self.handover.x, &self.experts.chosen];
        let heads = [
            &a.q, &a.k, &a.v, &a.gate, &a.q_tail, &a.k_tail, &r.q, &r.k, &r.v, &r.decay, &r.beta,
            &r.gate,
        ];
        all.extend(heads.map(|heads| &heads.values));
        all.extend((self.experts.early == 0).then_some(&self.experts.logits));
        let computed = self
            .after
            .iter()
            .filter(|op| matches!(op.kind, Op::Sum | Op::Sigmoid | Op::Add));
        all.extend(computed.map(|op| &op.operand));
        let actions = self.vectors.actions.iter();
        all.extend(
            actions
                .filter(|own| own.verb != Verb::Store && own.is_weights == 0)
                .map(|own| &own.values),
        );
        all.retain(|operand| operand.is_some());
        all
    }

    /// The bytes of weights, cached cells or state that the step must read, each counted once.
    pub fn read_bytes(&self) -> usize {
        match self.kind {
            Kind::Products => {
                let Experts { stored, used, .. } = self.experts;
                let [stored, used, tokens] = [stored, used, self.tokens].map(|n| n.max(1) as usize);
                let bytes = self
                    .matrices
                    .iter()
                    .map(|m| m.rows as usize * m.row_bytes as usize);
                product::matrices_read(stored, used, tokens) * bytes.sum::<usize>()
            }
            Kind::Attention => self.attention.read_bytes(self.tokens as usize),
            Kind::Recurrence => self.recurrence.read_bytes(),
            Kind::Vectors => self.vectors.weights().map(|own| own.bytes().len()).sum(),
        }
    }
}

/// Whether a product's y only passes on to another step, as it does within a routed block or into a
/// mixer. A kernel need not store such a y.
pub fn is_internal(steps: &[Step], product: usize) -> bool {
    let joins = |step: &&Step| step.kind != Kind::Products || step.router().is_some();
    let read = steps.iter().filter(joins);
    let mut read = read.flat_map(|step| step.awaited().into_iter().chain([&step.experts.logits]));
    read.any(|operand| operand.result() == Some(product))
}

/// The indices of the 64-bit words of a step that are addresses.
pub static ADDRESS_WORDS: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let marked = Step::<u64>::default().map(&mut |_| u64::MAX);
    let words = marked.words().iter().enumerate();
    words
        .filter(|(_, word)| **word == u64::MAX)
        .map(|(index, _)| index)
        .collect()
});

impl Step<u64> {
    /// The step's words, as C++ lays them out in memory.
    pub fn words(&self) -> &[u64] {
        // SAFETY: it is `repr(C)` and aligned as its addresses are, and build.rs asserts that no part
        // of it has padding.
        unsafe { std::slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>() / 8) }
    }

    /// What a kernel's `plan` is shown: a tag in place of each address.
    pub fn tagged(&self) -> Vec<u64> {
        let mut words = self.words().to_vec();
        for &index in ADDRESS_WORDS
            .iter()
            .filter(|&&index| self.words()[index] != 0)
        {
            words[index] = QGEMV_ADDRESS + index as u64;
        }
        words
    }

    /// Puts this step's addresses, and `scratch`, in place of their tags in a plan's arguments.
    pub fn untag(&self, arguments: &mut [u64], scratch: u64) {
        for word in arguments {
            let own = self.words().get(word.wrapping_sub(QGEMV_ADDRESS) as usize);
            *word = if *word == QGEMV_SCRATCH {
                scratch
            } else {
                *own.unwrap_or(word)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::Q8_0;

    #[test]
    fn a_plan_sees_no_address_and_its_arguments_get_them_back() {
        let step = Step::products(0, &[Shape::dense(&Q8_0, 3, 32); 2]).normed();
        let placed = |mut next: u64| {
            step.map(&mut |operand| {
                next += 256;
                if operand.is_some() { next } else { 0 }
            })
        };
        let (here, there) = (placed(1 << 40), placed(7 << 40));
        assert_eq!(here.tagged(), there.tagged());
        let mut arguments = [here.tagged(), vec![QGEMV_SCRATCH]].concat();
        there.untag(&mut arguments, 99);
        assert_eq!(arguments, [there.words(), &[99]].concat());
    }
}
