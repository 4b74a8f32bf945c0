//! What an address in a step stands for, before a back end has given it memory.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytemuck::Pod;
use half::f16;
use serde::{Deserialize, Serialize};

/// Equal operands share their memory, so a y that equals an input is stored over it. Lengths are in
/// 32-bit words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operand {
    #[default]
    None,
    /// Those of the job's product with this number.
    Weights(usize),
    /// The start of the job's x.
    X {
        len: usize,
    },
    /// The vectors of `cols` values whose norms are the start of the job's x.
    Unnormed {
        len: usize,
        cols: usize,
    },
    /// The job's result with this number.
    Y {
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
}

/// Values that every run starts from.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
pub struct Given {
    /// Stands for the rest in comparisons, as a cache has millions of values.
    key: u64,
    pub is_weights: bool,
    pub words: Arc<[u32]>,
}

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
        Self::new(values, None)
    }

    /// Values that are among a model's weights. As in a model, each `owner` has a copy of its own.
    pub fn weights(owner: usize, values: &[f32]) -> Self {
        Self::new(values, Some(owner))
    }

    fn new<T: Pod>(values: &[T], owner: Option<usize>) -> Self {
        let words: Arc<[u32]> = bytemuck::pod_collect_to_vec(values).into();
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one((&words, owner));
        let is_weights = owner.is_some();
        Self::Given(Given {
            key,
            is_weights,
            words,
        })
    }

    pub fn is_some(&self) -> bool {
        *self != Self::None
    }

    /// The words of a vector that a step can store; 0 for any other operand.
    pub fn len(&self) -> usize {
        match self {
            Self::X { len } | Self::Unnormed { len, .. } | Self::Y { len, .. } => *len,
            Self::Given(given) => given.words.len(),
            _ => 0,
        }
    }

    /// The number of the result that it is.
    pub fn result(&self) -> Option<usize> {
        match *self {
            Self::Y { index, .. } => Some(index),
            _ => None,
        }
    }

    /// Its values, or none unless it is given.
    pub fn given<T: Pod>(&self) -> Vec<T> {
        match self {
            Self::Given(given) => bytemuck::pod_collect_to_vec(&given.words),
            _ => Vec::new(),
        }
    }

    pub fn halves(&self) -> impl Iterator<Item = f16> + use<> {
        self.given().into_iter().map(f16::from_bits)
    }
}
