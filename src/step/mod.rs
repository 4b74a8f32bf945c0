//! One launch of decode: products of one input with the vector operations around them, attention,
//! or a recurrent update.
//!
//! [`Step`] and its parts are made from `kernels/step.h`, which documents each field and which the
//! patch includes. Where C++ has an address, a `Step` has an [`Operand`], and [`Step::map`] turns
//! those into a device's addresses. `verify` evaluates a step in f64, the CUDA back end launches it,
//! and the ggml back end makes the nodes of it that llama.cpp would.

mod fusion;
mod list;
mod operand;
mod product;
mod products;
pub mod seeded;

use std::ops::Range;
use std::sync::LazyLock;

pub use fusion::{Fusion, fuse, mark_early};
pub use header::*;
pub use operand::Operand;
pub use product::{ExpertUse, Link, NO_EXPERT, Place, Product, Shape};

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
    /// The 32-bit words of the operand that it takes.
    pub words: Range<usize>,
    /// Whether its values are f16, and not f32.
    pub halves: bool,
}

impl Step {
    /// Its results, in order. A gate's is empty, and attention has its token's row of each cache.
    pub fn results(&self) -> Vec<Stored<'_>> {
        fn whole(operand: &Operand) -> Stored<'_> {
            let (words, halves) = (0..operand.len(), false);
            Stored {
                operand,
                words,
                halves,
            }
        }
        fn own_row(cache: &Cache) -> Stored<'_> {
            let (operand, row) = (&cache.rows, cache.stride as usize / 2);
            let words = cache.own_cell() * row..(cache.own_cell() + 1) * row;
            Stored {
                operand,
                words,
                halves: true,
            }
        }
        let (attention, recurrence) = (&self.attention, &self.recurrence);
        match self.kind {
            Kind::Products => self.matrices.iter().map(|each| whole(&each.y)).collect(),
            Kind::Attention => vec![
                whole(&attention.y),
                own_row(&attention.keys),
                own_row(&attention.values),
            ],
            Kind::Recurrence => vec![whole(&recurrence.y), whole(&recurrence.states)],
        }
    }

    /// What earlier launches write for it in decode, which it may therefore read only after its wait.
    pub fn awaited(&self) -> Vec<&Operand> {
        let (a, r) = (&self.attention, &self.recurrence);
        let mut all = vec![
            &self.x,
            &self.experts.chosen,
            &a.q.values,
            &a.k.values,
            &a.v,
        ];
        all.extend([&r.q, &r.k, &r.v, &r.decay, &r.beta]);
        all.extend((self.experts.early == 0).then_some(&self.experts.logits));
        let computed = self
            .after
            .iter()
            .filter(|op| matches!(op.kind, Op::Sum | Op::Add));
        all.extend(computed.map(|op| &op.operand));
        all.retain(|operand| operand.is_some());
        all
    }

    /// Of a recurrent step: the size of a head, the heads, the key heads, the decays and the tokens.
    pub fn recurrence_sizes(&self) -> [usize; 5] {
        let (own, tokens) = (&self.recurrence, self.tokens);
        [own.head_size, own.heads, own.key_heads, own.decays, tokens].map(|size| size as usize)
    }

    /// The bytes of weights, cached cells or state that it must read, each counted once.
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
            Kind::Attention => {
                let Attention {
                    mask,
                    kv_heads,
                    head_size,
                    ..
                } = &self.attention;
                let seen = mask.halves().filter(|score| score.is_finite()).count();
                seen * (kv_heads * head_size) as usize * 2 * size_of::<u16>()
            }
            Kind::Recurrence => self.recurrence.state.len() * size_of::<f32>(),
        }
    }
}

impl Cache {
    /// The row of the token's own key or value.
    pub fn own_cell(&self) -> usize {
        (self.cell.given::<i64>()[0] - i64::from(self.first_cell)) as usize
    }
}

/// Whether a product's y only passes from one step to another within a routed block, attention or a
/// recurrent layer. A kernel may keep that to itself.
pub fn is_internal(steps: &[Step], product: usize) -> bool {
    let joins = |step: &&Step| step.kind != Kind::Products || step.router().is_some();
    let read = steps.iter().filter(joins);
    let mut read = read.flat_map(|step| step.awaited().into_iter().chain([&step.experts.logits]));
    read.any(|operand| operand.result() == Some(product))
}

/// The numbers of the 64-bit words of a step that are addresses.
pub static ADDRESS_WORDS: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let marked = Step::<u64>::default().map(&mut |_| u64::MAX);
    let words = marked.words().iter().enumerate();
    words
        .filter(|(_, word)| **word == u64::MAX)
        .map(|(index, _)| index)
        .collect()
});

impl Step<u64> {
    /// As C++ has it in memory.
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
