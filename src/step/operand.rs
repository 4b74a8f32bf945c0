//! What an address in a step stands for, before a back end has given it memory.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

use bytemuck::Pod;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::files::Bytes;

/// Equal operands share their memory, so a y that equals an input is stored over it. Lengths are in
/// 32-bit words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operand {
    #[default]
    None,
    /// The weights of the job's product with this number.
    Weights(usize),
    /// The start of the job's x.
    X {
        len: usize,
    },
    /// Vectors of `cols` values that the RMS norm turns into the start of the job's x.
    Unnormed {
        len: usize,
        cols: usize,
    },
    /// The job's result with this number.
    Y {
        index: usize,
        len: usize,
    },
    /// The result with this number, as its launch quantizes it for the next launch.
    Quantized {
        index: usize,
        len: usize,
    },
    /// A product's list of experts.
    Chosen(usize),
    /// Logits that choose a product's experts. With `tied`, the lower number must win some ties.
    Logits {
        product: usize,
        tied: bool,
    },
    Given(Given),
    /// The words of another operand from `first` on.
    Part {
        of: Box<Operand>,
        first: usize,
    },
}

/// Values that every run starts from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Given {
    /// A hash that stands for the bytes in comparisons, since a cache has millions of values.
    key: u64,
    pub is_weights: bool,
    /// Whole 32-bit words. Like the weights, they are sent separately from a serialized job.
    #[serde(skip)]
    pub bytes: Bytes,
}

impl std::fmt::Debug for Given {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:x}", self.key)
    }
}

impl Eq for Given {}

impl PartialEq for Given {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Hash for Given {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key.hash(state);
    }
}

impl Operand {
    /// Values that an earlier launch or the host would have written.
    pub fn of<T: Pod>(values: &[T]) -> Self {
        Self::new(bytemuck::cast_slice(values).to_vec(), None)
    }

    /// Values that are among a model's weights. As in a model, each `owner` has a copy of its own.
    pub fn weights(owner: usize, values: &[f32]) -> Self {
        Self::new(bytemuck::cast_slice(values).to_vec(), Some(owner))
    }

    pub(super) fn new(mut bytes: Vec<u8>, owner: Option<usize>) -> Self {
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let parts = bytes.par_chunks(1 << 20).map(|part| hasher.hash_one(part));
        Self::Given(Given {
            key: hasher.hash_one((parts.collect::<Vec<_>>(), owner)),
            is_weights: owner.is_some(),
            bytes: bytes.into(),
        })
    }

    /// The same memory, without its first `words`.
    pub fn skip(&self, words: usize) -> Self {
        match self.whole() {
            (_, 0) if words == 0 => self.clone(),
            (of, first) => Self::Part {
                of: Box::new(of.clone()),
                first: first + words,
            },
        }
    }

    /// The whole operand that this one lies in, and the word at which this one starts there.
    pub fn whole(&self) -> (&Self, usize) {
        match self {
            Self::Part { of, first } => (of, *first),
            _ => (self, 0),
        }
    }

    pub fn is_some(&self) -> bool {
        *self != Self::None
    }

    /// The length in words of a vector that a step can store; 0 for any other operand.
    pub fn len(&self) -> usize {
        match self {
            Self::X { len } | Self::Unnormed { len, .. } | Self::Y { len, .. } => *len,
            Self::Given(given) => given.bytes.len() / 4,
            Self::Part { of, first } => of.len() - first,
            _ => 0,
        }
    }

    /// The number of the job's result that this operand is, or is a part of.
    pub fn result(&self) -> Option<usize> {
        match *self.whole().0 {
            Self::Y { index, .. } => Some(index),
            _ => None,
        }
    }

    /// The values of a `Given` operand or of a part of one. Any other operand has none.
    pub fn given<T: Pod>(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(self.bytes())
    }

    /// The values that `given` returns, as bytes and without a copy.
    pub fn bytes(&self) -> &[u8] {
        match self.whole() {
            (Self::Given(given), first) => &given.bytes[4 * first..],
            _ => &[],
        }
    }
}
