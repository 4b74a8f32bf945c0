//! A job as a CUDA graph of launches in stream order, one for each step.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use half::f16;
use itertools::Itertools;

use super::driver::{Buffer, Graph};
use super::gpu::Gpu;
use super::late::{Late, Spans};
use super::resident::Resident;
use crate::backend::carried::{Carried, Writes};
use crate::backend::guards::VectorLayout;
use crate::backend::{Job, Output, Sustained, Timed, Unsupported, Workload};
use crate::record::{Cache, Clock, Resources};
use crate::step::{Kind, Operand, Step};

/// The duration of a graph in `sustain`: long enough to dwarf the gap between two replays.
const LONG_GRAPH: Duration = Duration::from_millis(10);

/// A way to launch steps of one shape: a kernel file's plan, a Triton kernel, or cuBLAS.
pub trait Launcher {
    /// # Safety
    /// The step's memory and `scratch` must live until the last replay of the launch has ended.
    unsafe fn launch(&self, step: &Step<u64>, scratch: u64) -> Result<()>;

    fn scratch_bytes(&self) -> usize {
        0
    }

    fn resources(&self) -> Option<Resources> {
        None
    }

    /// Whether the launch may start before the previous launch has ended.
    fn overlaps(&self) -> bool {
        false
    }

    /// Whether a `prepare` kernel runs first.
    fn prepares(&self) -> bool {
        false
    }
}

struct Launch {
    launcher: Rc<dyn Launcher>,
    weights: Rc<Resident>,
    /// The index in the job of the step's first product.
    first: usize,
    /// The step with its addresses, except those of weights, caches and states, which vary with the pass.
    step: Step<u64>,
    /// For a mixer, its index in the job and its step with symbolic operands.
    mixer: Option<(usize, Step)>,
    /// The memory that the launch may touch only after it has waited for the previous launch.
    awaited: Spans,
}

pub struct CudaWorkload {
    graph: Option<Graph>,
    launches: Vec<Launch>,
    scratches: BTreeMap<Kind, Buffer>,
    /// x, every y and the other operands, between guard zones.
    vectors: Buffer,
    layout: VectorLayout,
    writes: Writes,
    /// The x that was last loaded. `half_x` says whether the kernels take it rounded to f16.
    x: Vec<f32>,
    pub half_x: bool,
    gpu: Rc<Gpu>,
    cache: Cache,
    clock: Clock,
}

impl CudaWorkload {
    /// Lays out the job. `prepare` returns a step's launcher, and the weights in the layout that it
    /// needs.
    pub fn new(
        gpu: &Rc<Gpu>,
        job: &Job,
        steps: &[Step],
        mut prepare: impl FnMut(&Step) -> Result<(Rc<dyn Launcher>, Rc<Resident>)>,
    ) -> Result<Self> {
        let layout = VectorLayout::of_steps(job, steps)?;
        let vectors = Buffer::new(&gpu.context, 4 * layout.len)?;
        let launch = |(step, mixer): (&Step, Option<usize>)| {
            let (launcher, weights) = prepare(step)?;
            // Leave out results in caches and states, which a kernel may read before it waits.
            let count = match step.kind {
                Kind::Attention | Kind::Recurrence => 1,
                Kind::Products | Kind::Vectors => usize::MAX,
            };
            let results = step.results().into_iter().take(count);
            let awaited = results.map(|result| result.operand).chain(step.awaited());
            anyhow::Ok(Launch {
                launcher,
                weights,
                first: step.own_products().start,
                awaited: Spans::of(awaited.map(|operand| layout.at(operand))),
                step: step.map(&mut |operand| address(&vectors, &layout, operand)),
                mixer: mixer.map(|number| (number, step.clone())),
            })
        };
        let launches: Vec<Launch> =
            (job.launch_order(steps).into_iter().map(launch)).try_collect()?;

        let mut scratches = BTreeMap::new();
        for kind in launches.iter().map(|launch| launch.step.kind).unique() {
            let alike = launches.iter().filter(|launch| launch.step.kind == kind);
            let bytes = alike.map(|launch| launch.launcher.scratch_bytes());
            let scratch = Buffer::new(&gpu.context, bytes.fold(1, usize::max))?;
            scratch.write(0, &vec![0_u8; scratch.len()])?;
            scratches.insert(kind, scratch);
        }
        Ok(Self {
            graph: None,
            launches,
            scratches,
            vectors,
            layout,
            writes: Writes::of_pass(0),
            x: Vec::new(),
            half_x: false,
            gpu: Rc::clone(gpu),
            cache: job.cache,
            clock: job.clock,
        })
    }

    /// Queues `passes` passes, starting from the first copy of the weights.
    pub fn queue(&self, passes: usize) -> Result<()> {
        let mut all = (0..passes).cartesian_product(&self.launches);
        all.try_for_each(|(pass, launch)| self.start(launch, pass))
    }

    fn start(&self, launch: &Launch, pass: usize) -> Result<()> {
        let mut step = match &launch.mixer {
            Some((number, step)) => {
                step.map(
                    &mut |operand| match launch.weights.carried.locate(pass, *number, operand) {
                        Some((buffer, offset)) => buffer.at(offset),
                        None => address(&self.vectors, &self.layout, operand),
                    },
                )
            }
            None => launch.step.clone(),
        };
        for (matrix, product) in step.matrices.iter_mut().zip(launch.first..) {
            matrix.w = launch.weights.address(pass, product);
        }
        // SAFETY: this workload owns the graph, and all the memory that the step points to.
        unsafe { (launch.launcher).launch(&step, self.scratches[&step.kind].at(0)) }
    }

    /// Queues one pass, in which each launch that may start early gets its operands from `late`.
    fn queue_late(&self, late: &Late) -> Result<()> {
        for launch in &self.launches {
            if launch.launcher.overlaps() {
                late.hide(&launch.awaited)?;
                // The kernel must also wait for its `prepare` kernel. Run both now on the zeroed
                // operands, so that a kernel which skips that wait finds wrong prepared data.
                if launch.launcher.prepares() {
                    self.start(launch, 0)?;
                }
                late.reveal(&launch.awaited)?;
            }
            self.start(launch, 0)?;
        }
        Ok(())
    }

    fn capture(&self, passes: usize) -> Result<Graph> {
        Graph::capture(&self.gpu.context, || self.queue(passes))
    }

    fn most_passes(&self) -> usize {
        let limits = self
            .launches
            .iter()
            .map(|launch| launch.weights.most_passes);
        limits.min().unwrap_or(1)
    }

    fn time_replays(&self, graph: &Graph, count: usize) -> Result<Duration> {
        let replays = || (0..count).try_for_each(|_| graph.launch());
        self.gpu.context.time(self.clock, replays)
    }

    /// Where the job's mixers have their caches and states.
    fn carried(&self) -> &Carried<Buffer> {
        let mixer = self.launches.iter().find(|launch| launch.mixer.is_some());
        &mixer.unwrap_or(&self.launches[0]).weights.carried
    }

    /// Undoes all that runs have written to the vectors.
    fn reset(&self) -> Result<()> {
        match self.layout.overwrites_operands() {
            true => self.vectors.write(0, &self.layout.image(&self.x)),
            false => self.vectors.poison(4 * self.layout.x.start),
        }
    }
}

fn address(vectors: &Buffer, layout: &VectorLayout, operand: &Operand) -> u64 {
    match operand {
        Operand::None => 0,
        // Caches have an empty range in this layout, so an offset into one may lie past the buffer's end.
        _ => vectors.at(4 * layout.at(operand).start.min(layout.len)),
    }
}

impl Timed for CudaWorkload {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        let passes = wanted.min(self.most_passes());
        self.graph = Some(self.capture(passes)?);
        Ok(passes)
    }

    fn run(&mut self) -> Result<Duration> {
        let graph = self.graph.as_ref().expect("the passes were set");
        match self.cache {
            Cache::Cold | Cache::Decode => self.gpu.evict()?,
            Cache::Hot => {
                graph.launch()?;
                // What is checked must come from the launches that are timed.
                self.reset()?;
            }
        }
        self.time_replays(graph, 1)
    }

    fn sustain(&mut self, least: Duration) -> Result<Sustained> {
        // Each replay starts at the first copy, so a graph stays cold only if it makes whole laps
        // of the ring. All full rings of one job have the same number of copies.
        let laps = self.launches.iter().map(|launch| launch.weights.lap());
        let Some(lap) = laps.min().flatten() else {
            bail!(Unsupported(
                "too few copies to stay cold without eviction".into()
            ));
        };
        let one_lap = self.capture(lap)?;
        one_lap.launch()?;
        let laps = LONG_GRAPH.div_duration_f64(self.time_replays(&one_lap, 1)?);
        let passes = lap * (laps as usize).min(self.most_passes() / lap).max(1);
        let graph = self.capture(passes)?;
        self.reset()?;
        Sustained::lasting(least, passes, |count| self.time_replays(&graph, count))
    }
}

impl Workload for CudaWorkload {
    fn load(&mut self, x: &[f32]) -> Result<()> {
        self.x = x.to_vec();
        self.writes.reset(self.carried())?;
        if !self.half_x {
            return self.vectors.write(0, &self.layout.image(x));
        }
        self.vectors.write(0, &self.layout.image(&[]))?;
        let halves = x.iter().map(|&value| f16::from_f32(value).to_bits());
        (self.vectors).write(4 * self.layout.x.start, &Vec::from_iter(halves))
    }

    fn run_late(&mut self) -> Result<bool> {
        if !self
            .launches
            .iter()
            .any(|launch| launch.launcher.overlaps())
        {
            return Ok(false);
        }
        let context = &self.gpu.context;
        let late = Late::new(context, &self.gpu.late()?, &self.vectors)?;
        let graph = Graph::capture(context, || self.queue_late(&late))?;
        self.reset()?;
        self.writes.reset(self.carried())?;
        graph.launch()?;
        context.synchronize().map(|()| true)
    }

    fn output(&mut self) -> Result<Output> {
        let mut output = self.layout.output(&self.vectors.read()?);
        self.writes.report(self.carried(), &mut output)?;
        Ok(output)
    }

    fn resources(&self) -> Option<Resources> {
        self.launches.first()?.launcher.resources()
    }
}
