//! What a row is a measurement of.

use std::fmt;

use strum::{IntoStaticStr, VariantArray};

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// One GEMV, or in real decode the GEMVs of one launch.
    Tensor(TensorInfo),
    /// All of a token's GEMVs, replayed in order.
    Token,
    /// A whole token of llama.cpp's real decode.
    Decode,
    /// All the work of one kind that a token of real decode does besides its GEMVs.
    Overhead(Overhead),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Overhead {
    #[strum(serialize = "quantize_x")]
    Quantize,
    #[strum(serialize = "norms")]
    Norm,
    Attention,
    /// Reading, updating and storing a recurrent state.
    State,
    Rope,
    CacheWrite,
    /// Any other node of the graph.
    Other,
    /// Launches that could be tied to no node.
    Untied,
    /// Gaps between launches.
    Idle,
    /// llama.cpp's work before and after the graph, with the copies to and from a GPU.
    Host,
}

/// A [`Subject`] without its particulars. Rows of different kinds are never summed or compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SubjectKind {
    Tensor,
    Token,
    Decode,
    Overhead(Overhead),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub name: String,
    pub layer: Option<u32>,
    pub role: String,
    pub dimensions: Dimensions,
}

/// Shown as `4096x11008`, or `8x768x2048` for eight experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dimensions {
    /// Matrices read in the one launch: 1 when dense.
    pub experts: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Dimensions {
    /// What the CSV and the JSON hold for a subject that has no dimensions.
    pub const NONE: Self = Self {
        experts: 1,
        rows: 0,
        cols: 0,
    };
}

impl fmt::Display for Dimensions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.experts > 1 {
            write!(f, "{}x", self.experts)?;
        }
        write!(f, "{}x{}", self.rows, self.cols)
    }
}

impl Subject {
    /// The subject other than a tensor that has this name.
    pub fn named(name: &str) -> Option<Self> {
        let overheads = Overhead::VARIANTS.iter().copied().map(Self::Overhead);
        let mut all = [Self::Token, Self::Decode].into_iter().chain(overheads);
        all.find(|subject| subject.name() == name)
    }

    pub fn kind(&self) -> SubjectKind {
        match self {
            Self::Tensor(_) => SubjectKind::Tensor,
            Self::Token => SubjectKind::Token,
            Self::Decode => SubjectKind::Decode,
            Self::Overhead(overhead) => SubjectKind::Overhead(*overhead),
        }
    }

    /// The `tensor` column.
    pub fn name(&self) -> &str {
        match self {
            Self::Tensor(tensor) => &tensor.name,
            Self::Token => "token",
            Self::Decode => "decode",
            Self::Overhead(overhead) => overhead.into(),
        }
    }

    pub fn role(&self) -> &str {
        self.tensor().map_or(self.name(), |tensor| &tensor.role)
    }

    pub fn layer(&self) -> Option<u32> {
        self.tensor()?.layer
    }

    pub fn dimensions(&self) -> Option<Dimensions> {
        Some(self.tensor()?.dimensions)
    }

    fn tensor(&self) -> Option<&TensorInfo> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }
}
