//! What a row is a measurement of.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// One GEMV by itself.
    Tensor(TensorInfo),
    /// All of a token's GEMVs, replayed in order.
    Token,
}

/// A [`Subject`] without its particulars. Rows of different kinds are never summed or compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SubjectKind {
    Tensor,
    Token,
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
    /// What the CSV and the JSON hold for a subject that has none.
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
    pub fn kind(&self) -> SubjectKind {
        match self {
            Self::Tensor(_) => SubjectKind::Tensor,
            Self::Token => SubjectKind::Token,
        }
    }

    /// The `tensor` column.
    pub fn name(&self) -> &str {
        match self {
            Self::Tensor(tensor) => &tensor.name,
            Self::Token => "token",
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
            Self::Token => None,
        }
    }
}
