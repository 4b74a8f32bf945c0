//! One device, with every kernel that is to run on it.

use std::collections::HashSet;

use anyhow::{Result, anyhow, ensure};

use super::select::Filter;
use crate::backend::worker::{self, Guest};
use crate::backend::{Backend, Device, Target};
use crate::matrix::Shape;
use crate::measure::Policy;
use crate::quant::Format;
use crate::record::{Cache, Clock, Conditions, DeviceInfo, DeviceKind, Kernel, Origin, Peer};

/// The name of the token replay that takes our fastest kernel for each tensor.
pub const BEST: &str = "best";

/// What a bench is made from.
#[derive(Clone)]
pub struct Setup {
    pub target: Target,
    pub guests: Vec<Guest>,
    pub kernels: Filter,
    /// By default the finest clock that can time every kernel.
    pub clock: Option<Clock>,
}

/// A kernel, and where to find it.
pub struct Entry {
    /// 0 for the device's own, then the guests, then its witness.
    pub backend: usize,
    pub index: usize,
    pub kernel: Kernel,
    /// The kernel of the same back end that takes a token's tensors where this one cannot.
    pub stand_in: Option<usize>,
}

pub struct Bench {
    pub device: Box<dyn Device>,
    /// The guests, then the device's witness.
    others: Vec<Box<dyn Backend>>,
    pub info: DeviceInfo,
    /// On a CPU.
    pub threads: Option<usize>,
    pub clock: Clock,
    pub policy: Policy,
    /// The chosen kernels, in ladder order.
    pub entries: Vec<Entry>,
    /// The read-only kernels, the device's own first.
    pub readers: Vec<Entry>,
    /// By back end, kernel and format: those that were seen to read x before it was written.
    pub too_early: HashSet<(usize, usize, &'static Format)>,
}

impl Bench {
    pub fn open(setup: &Setup) -> Result<Self> {
        let device = setup.target.open()?;
        let spawn = |guest: &Guest| worker::spawn(setup.target, guest.clone());
        let guests = setup.guests.iter().map(spawn).collect::<Result<_>>()?;
        Self::new(device, guests, setup)
    }

    pub(super) fn new(
        device: Box<dyn Device>,
        guests: Vec<Box<dyn Backend>>,
        setup: &Setup,
    ) -> Result<Self> {
        let mut lists = vec![device.kernels()];
        let guest_count = guests.len();
        let others: Vec<_> = guests.into_iter().chain(device.witness()).collect();
        lists.extend(others.iter().map(|other| other.kernels()));
        let (readers, entries): (Vec<_>, Vec<_>) = choose(lists, guest_count, &setup.kernels)?
            .into_iter()
            .partition(|entry| entry.kernel.origin == Origin::ReadOnly);

        let info = device.info();
        let has_ggml = entries.iter().any(|e| e.kernel.origin == Origin::Ggml);
        let needs_host = has_ggml || info.kind == DeviceKind::Cpu;
        ensure!(
            !(needs_host && setup.clock == Some(Clock::Event)),
            "only the host clock can time ggml or a CPU"
        );
        let finest = if needs_host {
            Clock::Host
        } else {
            Clock::Event
        };
        let clock = setup.clock.unwrap_or(finest);
        let threads = match setup.target {
            Target::Cpu { threads } => Some(threads),
            Target::Cuda { .. } => None,
        };
        Ok(Self {
            policy: Policy::tensor(info.kind, clock),
            device,
            others,
            info,
            threads,
            clock,
            entries,
            readers,
            too_early: HashSet::new(),
        })
    }

    /// The device's own back end, then the others.
    pub fn backends(&self) -> Vec<&dyn Backend> {
        let others = self.others.iter().map(|other| &**other);
        [&*self.device as &dyn Backend]
            .into_iter()
            .chain(others)
            .collect()
    }

    /// The entries whose kernels compete.
    pub fn contenders(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.kernel.competes())
    }

    /// The repacking kernels that take one of `shapes` and were left out, though the same build's
    /// plain one was chosen.
    pub fn left_out_repacking(&self, shapes: &HashSet<Shape>) -> Vec<String> {
        let left_out = |plain: &Entry| {
            let backend = self.backends()[plain.backend];
            let kernels = backend.kernels();
            let is_partner = |kernel| stand_in(kernel, &kernels) == Some(plain.index);
            let index = kernels.iter().position(is_partner)?;
            let name = &kernels[index].name;
            let chosen = self.entries.iter().any(|entry| entry.kernel.name == *name);
            let takes = |&shape| backend.supports(index, shape).is_ok();
            (!chosen && shapes.iter().any(takes)).then(|| name.clone())
        };
        self.entries.iter().filter_map(left_out).collect()
    }

    pub fn conditions(&self, cache: Cache) -> Conditions {
        Conditions {
            cache,
            threads: self.threads,
        }
    }

    pub fn peers(&self) -> Vec<Peer> {
        self.others
            .iter()
            .filter_map(|guest| guest.peer())
            .collect()
    }

    /// Gets the chosen kernels ready for these formats.
    pub fn expect(&self, formats: impl Iterator<Item = &'static Format>) {
        let formats = Vec::from_iter(formats.collect::<HashSet<_>>());
        for (index, backend) in self.backends().into_iter().enumerate() {
            let own = self
                .entries
                .iter()
                .chain(&self.readers)
                .filter(|e| e.backend == index);
            backend.expect(&Vec::from_iter(own.map(|entry| entry.index)), &formats);
        }
    }
}

fn stand_in(kernel: &Kernel, siblings: &[Kernel]) -> Option<usize> {
    siblings
        .iter()
        .position(|plain| kernel.falls_back_to(plain))
}

/// The kernels that pass `filter`, and the read-only ones. A guest was asked for by its own flag,
/// so if none of its kernels pass it keeps them all, the fusing ones only when they have a rival.
fn choose(lists: Vec<Vec<Kernel>>, guests: usize, filter: &Filter) -> Result<Vec<Entry>> {
    let rungs = lists
        .iter()
        .flatten()
        .filter(|k| k.origin != Origin::ReadOnly);
    let names: Vec<&str> = rungs.clone().map(|kernel| kernel.name.as_str()).collect();
    let choices = |error| anyhow!("{error}\nThe kernels here are {}", names.join(", "));
    filter.require_matches("kernel", &names).map_err(choices)?;
    let mut seen = HashSet::from([BEST]);
    for name in names {
        ensure!(
            seen.insert(name),
            "two kernels are named {name:?}; give the build another label or the file another name"
        );
    }
    let fusing = rungs
        .into_iter()
        .any(|k| k.fuses() && filter.passes(&k.name));

    let mut entries = Vec::new();
    for (backend, kernels) in lists.into_iter().enumerate() {
        let unfiltered =
            (1..=guests).contains(&backend) && !kernels.iter().any(|k| filter.passes(&k.name));
        for (index, kernel) in kernels.iter().enumerate() {
            let wanted = filter.passes(&kernel.name) || unfiltered && (fusing || !kernel.fuses());
            if wanted || kernel.origin == Origin::ReadOnly {
                entries.push(Entry {
                    backend,
                    index,
                    kernel: kernel.clone(),
                    stand_in: stand_in(kernel, &kernels),
                });
            }
        }
    }
    Ok(entries)
}
