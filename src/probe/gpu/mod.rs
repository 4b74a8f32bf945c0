//! A GPU's probes, in the manner of Jia et al., arXiv 1903.07486.

mod bandwidth;
mod code;
mod costs;
mod granularity;
mod latency;
mod sustained;
mod tlb;

use super::Spec;
use crate::backend::cuda::probe::Prober;

/// The probes in the order that they run. `sustained` comes last because it heats the card.
pub const PROBES: &[Spec<Prober>] = &[
    latency::PROBE,
    granularity::PROBE,
    tlb::PROBE,
    costs::BANKS,
    bandwidth::LEVELS,
    bandwidth::LOADS,
    bandwidth::IN_FLIGHT,
    costs::INSTRUCTIONS,
    code::PROBE,
    costs::LAUNCH,
    sustained::PROBE,
];
