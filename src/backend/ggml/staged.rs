//! What a workload's graphs are made from.

use std::cell::Cell;
use std::rc::Rc;

use super::shared::Shared;
use super::vectors::Vectors;
use super::weights::Weights;
use crate::matrix::Shape;
use crate::record::Cache;
use crate::step::Step;

/// All that a workload's graphs read and write.
pub struct Staged {
    pub shapes: Vec<Shape>,
    pub steps: Vec<Step>,
    pub weights: Rc<Weights>,
    pub vectors: Vectors,
    pub shared: Rc<Shared>,
    pub cache: Cache,
    /// The runs since x was loaded that had to start from an idle GPU.
    pub idle_starts: Cell<u32>,
}

impl Staged {
    pub fn products(&self) -> usize {
        self.shapes.len()
    }
}
