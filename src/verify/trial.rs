//! What a case of `qgemv check` asks of a kernel.

use super::Input;
use crate::step::{Product, Step};

pub struct Trial {
    pub products: Vec<Product>,
    pub inputs: Vec<Input>,
    pub chained: bool,
    /// None where each kernel may fuse what it can.
    pub required: Vec<Step>,
}
