//! One device, with every kernel that is to run on it.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};

use super::select::Filter;
use crate::backend::{Backend, Device, Target, Unsupported, cold, ladders};
use crate::external::{self, External};
use crate::model::Tensor;
use crate::quant::Format;
use crate::record::{Cache, Clock, DeviceInfo, Kernel, Origin, Peer};
use crate::stats::Sampler;
use crate::step::{Product, Shape};
use crate::support::substream;
use crate::system::require_memory;
use crate::verify::Passed;

/// The name of the token replay that takes qgemv's fastest kernel for each tensor.
pub const BEST: &str = "best";

/// What a harness is made from.
#[derive(Clone)]
pub struct Setup {
    pub target: Target,
    pub externals: Vec<External>,
    pub kernels: Filter,
    /// By default the finest clock that can time every kernel.
    pub clock: Option<Clock>,
}

/// The indices of a back end and its kernel, and all else that sets the kernel's time on one product.
pub type Identity = (usize, usize, Shape, Cache);

/// A kernel, and where to find it.
pub struct KernelRef {
    /// Indices into [`Harness::backends`], and into that back end's kernels.
    pub backend: usize,
    pub index: usize,
    pub kernel: Kernel,
    /// The kernel of the same back end that takes a token's tensors where this one cannot.
    pub fallback: Option<usize>,
}

pub struct Harness {
    pub device: Box<dyn Device>,
    /// The device's ladder if it has one, then the external back ends, then the vendor's.
    pub backends: Vec<Box<dyn Backend>>,
    pub info: DeviceInfo,
    /// On a CPU.
    pub threads: Option<usize>,
    pub clock: Clock,
    pub sampler: Sampler,
    /// The chosen kernels, in ladder order.
    pub entries: Vec<KernelRef>,
    /// The chosen kernels that take attention or a recurrent update, and no products.
    pub mixers: Vec<KernelRef>,
    pub passed: Rc<Passed>,
    /// The read-only kernels, the device's own first.
    pub readers: Vec<KernelRef>,
    /// The passes that fill a sample, so that each shape is calibrated once.
    pub passes: RefCell<HashMap<Identity, usize>>,
}

impl Harness {
    pub fn open(setup: &Setup) -> Result<Self> {
        cold::given_cache_bytes()?;
        let build = setup.externals.iter().find_map(External::ggml_folder);
        let device = external::open_device(setup.target, build)?;
        let externals = external::spawn(setup.target, device.cache_bytes(), &setup.externals)?;
        Self::new(device, externals, setup)
    }

    pub(super) fn new(
        device: Box<dyn Device>,
        externals: Vec<Box<dyn Backend>>,
        setup: &Setup,
    ) -> Result<Self> {
        let (ladder, vendor) = (device.ladder(), device.vendor_kernels());
        let first = usize::from(ladder.is_some());
        let external = first..first + externals.len();
        let backends: Vec<_> = ladder.into_iter().chain(externals).chain(vendor).collect();
        let lists = backends.iter().map(|backend| backend.kernels()).collect();
        let (readers, entries): (Vec<_>, Vec<_>) = choose(lists, external, &setup.kernels)?
            .into_iter()
            .partition(|entry| entry.kernel.origin == Origin::ReadOnly);
        let (mixers, entries): (Vec<_>, Vec<_>) = entries
            .into_iter()
            .partition(|entry| entry.kernel.role.is_some());

        let info = device.info();
        // ggml's events carry no timestamps, so ggml needs the host's clock.
        let has_ggml = entries.iter().any(|entry| entry.kernel.build.is_some());
        let usable =
            |clock| (clock == Clock::Host || !has_ggml) && setup.clock.is_none_or(|c| c == clock);
        let clock = device.clocks().iter().find(|(clock, _)| usable(*clock));
        let &(clock, sample) = clock.context("only the host clock can time ggml or a CPU")?;
        Ok(Self {
            sampler: Sampler::tensor(sample, info.kind.drifts()),
            device,
            backends,
            info,
            threads: setup.target.threads(),
            clock,
            entries,
            mixers,
            passed: Rc::default(),
            readers,
            passes: RefCell::default(),
        })
    }

    /// The entries whose kernels read the model's own bytes, and so compete.
    pub fn competing(&self) -> impl Iterator<Item = &KernelRef> {
        self.entries.iter().filter(|entry| entry.kernel.competes())
    }

    /// The kernel that runs `shape` for an entry: its own, or else its fallback.
    pub fn kernel_for(&self, entry: &KernelRef, shape: Shape) -> Result<usize> {
        let supported = |kernel| {
            self.backends[entry.backend]
                .supports(kernel, shape)
                .map(|_| kernel)
        };
        match (supported(entry.index), entry.fallback) {
            (Err(refusal), Some(fallback)) if refusal.is::<Unsupported>() => supported(fallback),
            (own, _) => own,
        }
    }

    /// The names of the repacking kernels that take one of `shapes` but were left out, though the
    /// same build's plain kernel was chosen.
    pub fn left_out_repacking(&self, shapes: &HashSet<Shape>) -> Vec<String> {
        let left_out = |plain: &KernelRef| {
            let backend = &self.backends[plain.backend];
            let kernels = backend.kernels();
            let is_partner = |kernel| fallback(kernel, &kernels) == Some(plain.index);
            let index = kernels.iter().position(is_partner)?;
            let name = &kernels[index].name;
            let chosen = self.entries.iter().any(|entry| entry.kernel.name == *name);
            let takes = |&shape| backend.supports(index, shape).is_ok();
            (!chosen && shapes.iter().any(takes)).then(|| name.clone())
        };
        self.entries.iter().filter_map(left_out).collect()
    }

    /// A tensor's product, if the host has the memory to make and check it. Each back end sees to
    /// the memory for its own copies of the weights.
    pub fn product(&self, tensor: &Tensor, batch: usize, seed: u64) -> Result<Product, String> {
        /// Bytes for each element of x and of y: both references, and what goes into making them.
        const REFERENCES: usize = 96;
        /// Bytes for each element and each kernel: the kernel's own copy, and the copy read back.
        const EACH_KERNEL: usize = 8;
        let shape = tensor.shape()?.in_batch(batch);
        let weights = usize::from(tensor.is_made()) * shape.stored_bytes();
        let each = REFERENCES + EACH_KERNEL * self.entries.len();
        require_memory(weights + (shape.x_len() + shape.y_len()) * each)
            .map_err(|error| error.to_string())?;
        let layer = tensor.layer.unwrap_or_default().into();
        Ok(tensor
            .product(seed)?
            .in_batch(batch, substream(seed, layer)))
    }

    pub fn peers(&self) -> Vec<Peer> {
        self.backends
            .iter()
            .filter_map(|backend| backend.peer())
            .collect()
    }

    /// Tells the back ends which formats the chosen kernels will meet, so that they can compile
    /// them together. Kernels that fuse are included only if `fused_too`.
    pub fn expect(&self, launches: impl Iterator<Item = Vec<&'static Format>>, fused_too: bool) {
        let launches = Vec::from_iter(launches.collect::<HashSet<_>>());
        for (index, backend) in self.backends.iter().enumerate() {
            let own = self
                .entries
                .iter()
                .chain(&self.readers)
                .filter(|e| e.backend == index && (fused_too || !e.kernel.fuses()));
            backend.expect(&Vec::from_iter(own.map(|entry| entry.index)), &launches);
        }
    }
}

fn fallback(kernel: &Kernel, siblings: &[Kernel]) -> Option<usize> {
    siblings
        .iter()
        .position(|plain| kernel.falls_back_to(plain))
}

/// Returns the kernels that pass `filter`, and the read-only kernels. An `external` back end was
/// asked for by its own flag, so if none of its kernels pass, all are kept. Its fused kernels are
/// then kept only if another fused kernel passes, to compare them with.
fn choose(
    lists: Vec<Vec<Kernel>>,
    external: Range<usize>,
    filter: &Filter,
) -> Result<Vec<KernelRef>> {
    let rungs = lists
        .iter()
        .flatten()
        .filter(|k| k.origin != Origin::ReadOnly);
    let names: Vec<&str> = rungs.clone().map(|kernel| kernel.name.as_str()).collect();
    let choices = |error| anyhow!("{error}\nThe kernels here are {}", names.join(", "));
    for (device, kernels) in ladders() {
        let mut elsewhere = kernels.iter().filter(|k| !names.contains(&k.name.as_str()));
        if let Some(Kernel { name, .. }) = elsewhere.find(|k| filter.patterns().contains(&k.name)) {
            return Err(choices(anyhow!("{name} runs only on --device {device}")));
        }
    }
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
            external.contains(&backend) && !kernels.iter().any(|k| filter.passes(&k.name));
        for (index, kernel) in kernels.iter().enumerate() {
            let wanted = filter.passes(&kernel.name) || unfiltered && (fusing || !kernel.fuses());
            if wanted || kernel.origin == Origin::ReadOnly {
                entries.push(KernelRef {
                    backend,
                    index,
                    kernel: kernel.clone(),
                    fallback: fallback(kernel, &kernels),
                });
            }
        }
    }
    Ok(entries)
}
