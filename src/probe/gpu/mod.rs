//! A GPU's probes, in the manner of Jia et al., arXiv 1903.07486.

mod bandwidth;
mod banks;
mod code;
mod granularity;
mod in_flight;
mod instructions;
mod latency;
mod launch;
mod loads;
mod sustained;
mod tlb;

use super::Spec;
use crate::backend::cuda::probe::Prober;

/// The one that heats the card comes last.
pub const PROBES: &[Spec<Prober>] = &[
    latency::PROBE,
    granularity::PROBE,
    tlb::PROBE,
    banks::PROBE,
    bandwidth::PROBE,
    loads::PROBE,
    in_flight::PROBE,
    instructions::PROBE,
    code::PROBE,
    launch::PROBE,
    sustained::PROBE,
];
