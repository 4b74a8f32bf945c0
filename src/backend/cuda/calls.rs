//! Passes as calls to code with an interface of its own, one for each product.

use std::rc::Rc;

use anyhow::Result;

use super::resident::Resident;
use super::vectors::Vectors;
use super::workload::Passes;
use crate::record::Resources;
use crate::step::{Matrix, Step};

/// The device addresses of one product. They stay valid as long as any launch that uses them.
#[derive(Clone, Copy)]
pub struct Operands {
    pub w: u64,
    pub x: u64,
    pub y: u64,
}

impl Operands {
    /// A step of one dense product that has these addresses, to fill in a plan's arguments.
    pub fn step(self) -> Step<u64> {
        let (Self { w, x, y }, mut step) = (self, Step::default());
        step.x = x;
        step.matrices.push(Matrix {
            w,
            y,
            ..Matrix::default()
        });
        step
    }
}

/// Queues one product.
pub type Call = Box<dyn Fn(Operands) -> Result<()>>;

pub struct Calls {
    /// Each with its product's operands in the first pass.
    calls: Vec<(Call, Operands)>,
    weights: Rc<Resident>,
    resources: Option<Resources>,
}

impl Calls {
    pub fn new(
        calls: Vec<Call>,
        weights: &Rc<Resident>,
        vectors: &Vectors,
        resources: Option<Resources>,
    ) -> Self {
        let operands = (0..calls.len()).map(|product| Operands {
            w: weights.address(0, product),
            x: vectors.x(product),
            y: vectors.y(product),
        });
        Self {
            calls: calls.into_iter().zip(operands).collect(),
            weights: Rc::clone(weights),
            resources,
        }
    }
}

impl Passes for Calls {
    fn weights(&self) -> Vec<&Resident> {
        vec![&self.weights]
    }

    fn queue(&self, passes: usize) -> Result<()> {
        for pass in 0..passes {
            for (product, (call, operands)) in self.calls.iter().enumerate() {
                let w = self.weights.address(pass, product);
                call(Operands { w, ..*operands })?;
            }
        }
        Ok(())
    }

    fn resources(&self) -> Option<Resources> {
        self.resources
    }
}
