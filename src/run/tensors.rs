//! Every kernel on every tensor, one tensor at a time.

use std::collections::HashMap;
use std::time::Instant;

use super::benchmark::Benchmark;
use super::candidate::Candidate;
use super::diagnosis::{diagnose, hot_share, may_stay_cached};
use super::energy::Meter;
use super::harness::KernelRef;
use super::paired::{KernelGroup, PairedJob, compare_kernels};
use super::roof::RoofMonitor;
use super::{Harness, Log, Plan};
use crate::backend::Job;
use crate::model::{Model, Tensor};
use crate::record::{
    Cache, Conditions, DeviceKind, Dimensions, Energy, Kernel, Outcome, Pairing, Row, Scenario,
    Subject, TensorInfo,
};
use crate::stats::MIN_ROUNDS;
use crate::step::{Product, Shape};
use crate::support::distinct;
use crate::verify::{Input, Reference};

/// Which kernels take part in a benchmark.
type Wanted<'a> = &'a dyn Fn(&Kernel) -> bool;

/// Runs a model's benchmarks on one harness, and keeps what later ones need from earlier ones.
pub struct Scheduler<'a> {
    pub harness: &'a Harness,
    pub roof_monitor: RoofMonitor,
    pub plan: &'a Plan,
    pub meter: Option<Meter<'a>>,
    model: Option<&'a Model>,
    pub batch: usize,
    /// The references by tensor name and type, one for each of [`Self::inputs`].
    references: HashMap<(String, u32), Vec<Reference>>,
    /// For each shape and each entry, the sum of its cold times; `None` if any of its rows was not ok.
    times: HashMap<Shape, Vec<Option<f64>>>,
    /// For each shape and each entry, what was measured on the first tensor of that shape.
    per_shape: HashMap<Shape, Vec<PerShape>>,
    /// The jobs whose kernels are still to be compared in pairs, each with its lines.
    pub(super) paired_jobs: Vec<(PairedJob, Vec<Pairing>)>,
}

/// What is measured once for a kernel and a shape, and holds for every tensor of that shape.
#[derive(Clone, Copy, Default)]
struct PerShape {
    hot_share: Option<f64>,
    energy: Option<Energy>,
}

impl<'a> Scheduler<'a> {
    pub fn new(harness: &'a Harness, roof_monitor: RoofMonitor, plan: &'a Plan) -> Self {
        Self {
            harness,
            roof_monitor,
            plan,
            meter: None,
            model: None,
            batch: 1,
            references: HashMap::new(),
            times: HashMap::new(),
            per_shape: HashMap::new(),
            paired_jobs: Vec::new(),
        }
    }

    /// Selects the model and the batch for the work that follows.
    pub fn start(&mut self, model: &'a Model, batch: usize) {
        if self.batch != batch || !self.model.is_some_and(|own| std::ptr::eq(own, model)) {
            self.references.clear();
        }
        (self.model, self.batch) = (Some(model), batch);
    }

    /// The scenario of the products alone, with no KV cache and no draft.
    pub fn scenario(&self) -> Scenario {
        Scenario {
            batch: self.batch,
            ..Scenario::default()
        }
    }

    pub fn model(&self) -> &'a Model {
        self.model.expect("a model has been started")
    }

    /// Measures again the kernels of a tensor's `old` rows. Other kernels get skipped rows.
    pub(super) fn rows_again(&mut self, tensor: &Tensor, old: &[Row]) -> Vec<Row> {
        let Ok(product) = self.product(tensor) else {
            return Vec::new();
        };
        let mut rows = Vec::new();
        for cache in distinct(old.iter().map(|row| row.conditions.cache)) {
            let is_old = |kernel: &Kernel| {
                (old.iter()).any(|row| row.is_of(kernel) && row.conditions.cache == cache)
            };
            let mut own = self.benchmark(tensor, &product, cache, &is_old);
            if cache == Cache::Cold {
                self.explain(&mut own, product.shape);
            }
            rows.append(&mut own);
        }
        rows
    }

    pub fn inputs(&self, len: usize) -> [Input; 2] {
        Input::pair(len, self.plan.seed)
    }

    /// The tensor's product, with its references worked out, or why it cannot be measured.
    pub fn product(&mut self, tensor: &Tensor) -> Result<Product, String> {
        let product = self.harness.product(tensor, self.batch, self.plan.seed)?;
        let inputs = self.inputs(product.shape.x_len());
        let references = self.references.entry(key(tensor, &product));
        let references =
            references.or_insert_with(|| Reference::of(&product, &[&inputs[0].x, &inputs[1].x]));
        references[0].require_finite().map(|()| product)
    }

    /// Runs a benchmark on products that came from [`Self::product`]. `names` is empty unless the
    /// job is a token replay, where it names the products and the mixers.
    pub fn run_benchmark(
        &mut self,
        tensors: &[&Tensor],
        job: &Job,
        candidates: Vec<Result<Candidate, Outcome>>,
        names: &[&str],
    ) -> Vec<Outcome> {
        let is_token = !names.is_empty();
        let pairs = tensors.iter().zip(&job.products);
        let references = pairs.map(|(tensor, product)| &self.references[&key(tensor, product)][..]);
        let is_new = (job.shapes()).any(|shape| !self.per_shape.contains_key(&shape));
        let sampler = match self.harness.sampler {
            sampler if is_token => sampler.headline(),
            sampler if is_new => sampler,
            sampler => sampler.with_rounds(MIN_ROUNDS),
        };
        let metered = job.cache == Cache::Cold && (is_token || is_new && self.plan.each_tensor);
        let benchmark = Benchmark {
            job,
            inputs: &self.inputs(job.x_len()),
            references: &references.collect::<Vec<_>>(),
            names,
            sampler,
            meter: self.meter.as_ref().filter(|_| metered),
        };
        benchmark.run(self.harness, &mut self.roof_monitor, candidates)
    }

    /// Queues a cold job for a paired comparison, in each group of kernels where the baseline and
    /// at least one other kernel were right.
    pub(super) fn queue_pairs(
        &mut self,
        tensors: &[&Tensor],
        job: &Job,
        (subject, type_name, at): (&str, &str, Scenario),
        results: Vec<(&KernelRef, Result<Candidate, Outcome>, &Outcome)>,
        log: &Log,
    ) {
        let result_of = |kernel: (usize, usize)| {
            let found = results
                .iter()
                .find(|(e, ..)| (e.backend, e.index) == kernel);
            found.map(|(_, candidate, outcome)| (candidate.clone(), *outcome))
        };
        let is_ok = |result: &(_, &Outcome)| matches!(result.1, Outcome::Ok(_));
        let own = |side: &KernelRef| result_of((side.backend, side.index));
        // A build that does not repack a tensor multiplies it as it is.
        let stand_in = |side: &KernelRef| match own(side)? {
            (_, Outcome::Skipped(_)) => result_of((side.backend, side.fallback?)),
            result => Some(result),
        };
        for mut group in KernelGroup::among(self.harness) {
            group.sides.retain(|side| own(side).is_some());
            if group.sides.is_empty() {
                continue;
            }
            let base = group.sides[0];
            let any_own = group.sides.iter().any(|s| own(s).iter().any(is_ok));
            group.sides.retain(|side| stand_in(side).iter().any(is_ok));
            // If the user's first variant does not take the job, the next becomes the baseline.
            let has_base = base.kernel.build.is_none() || stand_in(base).iter().any(is_ok);
            if group.sides.len() < 2 || !has_base || !any_own {
                continue;
            }
            let references = |(tensor, product)| self.references[&key(tensor, product)].clone();
            let sides = group.sides.iter().filter_map(|side| stand_in(side));
            let paired = PairedJob {
                job: job.clone(),
                references: (tensors.iter().copied().zip(&job.products).map(references)).collect(),
                sides: sides.map(|side| side.0).collect(),
            };
            let lines = group.lines(log.run, subject, type_name, (at, job.read_bytes() as u64));
            self.paired_jobs.push((paired, lines));
        }
    }

    /// Compares the kernels of the jobs that [`Self::queue_pairs`] has kept.
    pub(super) fn compare_pairs(&mut self, log: &mut Log) {
        let (jobs, lines): (Vec<_>, Vec<_>) = self.paired_jobs.drain(..).unzip();
        if !jobs.is_empty() {
            let device = (self.harness, &mut self.roof_monitor);
            let limits = (self.plan.effort, Instant::now());
            compare_kernels(device, lines, &mut |job| jobs[job].clone(), limits, log);
        }
    }

    pub fn job(&self, products: Vec<Product>, cache: Cache) -> Job {
        Job {
            cache,
            ..Job::cold(products, self.harness.clock)
        }
    }

    /// The index of qgemv's fastest kernel on this tensor's shape, which is measured now if need be.
    pub fn fastest(&mut self, tensor: &Tensor, shape: Shape) -> Option<usize> {
        if !self.times.contains_key(&shape) {
            let product = self.product(tensor).ok()?;
            self.cold_rows(tensor, &product, &|kernel| kernel.origin.is_ours());
        }
        let timed = self.entries().zip(self.times.get(&shape)?);
        let ours = timed.filter(|(entry, _)| entry.kernel.origin.is_ours());
        let ok = ours.filter_map(|(entry, &us)| Some((entry.index, us?)));
        ok.min_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(index, _)| index)
    }

    /// The entries that take one tensor at a time.
    fn entries(&self) -> impl Iterator<Item = &'a KernelRef> + use<'a> {
        self.harness
            .entries
            .iter()
            .filter(|entry| !entry.kernel.fuses())
    }

    /// The cold rows with their diagnosis, then the hot ones if they are wanted.
    pub(super) fn rows(&mut self, tensor: &Tensor, log: &Log) -> Vec<Row> {
        let product = match self.product(tensor) {
            Ok(product) => product,
            Err(reason) => return vec![self.row(tensor, Cache::Cold, Outcome::Skipped(reason))],
        };
        let (shape, cache_bytes) = (product.shape, self.harness.info.cache_bytes);
        let cache_is_known = self.harness.info.kind != DeviceKind::Ggml;
        let fits = |bytes: u64| cache_is_known && may_stay_cached(bytes as usize, cache_bytes);
        let mut rows = self.cold_rows(tensor, &product, &|_| true);
        let is_new = !self.per_shape.contains_key(&shape);
        if is_new {
            let (harness, job) = (self.harness, self.job(vec![product.clone()], Cache::Cold));
            let uniform = |e: &KernelRef| Candidate::uniform(harness, e, &job);
            let results = (self.entries().zip(&rows)).map(|(e, row)| (e, uniform(e), &row.outcome));
            let (name, at) = (dimensions(tensor).to_string(), self.scenario());
            self.queue_pairs(
                &[tensor],
                &job,
                (&name, &tensor.type_name, at),
                results.collect(),
                log,
            );
        }
        let hot = match self.plan.hot || is_new && fits(shape.read_bytes() as u64) {
            true => self.benchmark(tensor, &product, Cache::Hot, &|_| true),
            false => Vec::new(),
        };

        let measured_once = |(index, cold): (usize, &Row)| {
            let (timing, bytes) = cold.timing().zip(cold.bytes)?;
            let hot = hot.get(index).and_then(Row::timing).filter(|_| fits(bytes));
            Some(PerShape {
                hot_share: hot.and_then(|hot| hot_share(timing, hot, bytes)),
                energy: timing.energy,
            })
        };
        self.per_shape.entry(shape).or_insert_with(|| {
            let found = rows.iter().enumerate().map(measured_once);
            found.map(Option::unwrap_or_default).collect()
        });
        self.explain(&mut rows, shape);
        // Asked for or not, a hot row that shows a fault of its own is kept.
        let shown = |(hot, cold): &(Row, &Row)| {
            self.plan.hot || hot.outcome.is_fault() && !cold.outcome.is_fault()
        };
        let hot = hot.into_iter().zip(&rows).filter(shown).map(|pair| pair.0);
        rows.append(&mut hot.collect());
        rows
    }

    /// Gives cold rows their diagnosis, and what was measured once for their shape.
    fn explain(&self, rows: &mut [Row], shape: Shape) {
        for (row, per_shape) in rows.iter_mut().zip(&self.per_shape[&shape]) {
            if let (Outcome::Ok(timing), Some(bytes)) = (&mut row.outcome, row.bytes) {
                timing.diagnosis = Some(diagnose(timing, bytes, 1, per_shape.hot_share));
                timing.energy = per_shape.energy;
            }
        }
    }

    /// Measures a tensor's cold rows, and adds their times to the shape's totals.
    fn cold_rows(&mut self, tensor: &Tensor, product: &Product, wanted: Wanted) -> Vec<Row> {
        let rows = self.benchmark(tensor, product, Cache::Cold, wanted);
        let totals = self.times.entry(product.shape);
        let totals = totals.or_insert_with(|| vec![Some(0.0); rows.len()]);
        for (total, row) in totals.iter_mut().zip(&rows) {
            *total = total
                .zip(row.timing())
                .map(|(total, timing)| total + timing.us);
        }
        rows
    }

    /// A row for each of [`Self::entries`].
    fn benchmark(
        &mut self,
        tensor: &Tensor,
        product: &Product,
        cache: Cache,
        wanted: Wanted,
    ) -> Vec<Row> {
        let (harness, job) = (self.harness, self.job(vec![product.clone()], cache));
        let candidates = self.entries().map(|entry| match wanted(&entry.kernel) {
            true => Candidate::uniform(harness, entry, &job),
            false => Err(Outcome::Skipped(String::new())),
        });
        let mut outcomes = self.run_benchmark(&[tensor], &job, candidates.collect(), &[]);
        let read = product.shape.read_bytes() as u64;
        for outcome in &mut outcomes {
            if let Outcome::Ok(timing) = outcome {
                timing.token_bytes = tensor.read_bytes().filter(|&bytes| bytes < read);
            }
        }
        let reads = |entry: &KernelRef| harness.backends[entry.backend].reads(product.shape);
        let row = |(entry, outcome): (&KernelRef, Outcome)| Row {
            kernel: Some(entry.kernel.name.clone()),
            bytes: Some(reads(entry).read_bytes() as u64),
            ..self.row(tensor, cache, outcome)
        };
        self.entries().zip(outcomes).map(row).collect()
    }

    /// A row for the tensor as a whole, with no kernel named.
    fn row(&self, tensor: &Tensor, cache: Cache, outcome: Outcome) -> Row {
        Row {
            subject: Subject::Tensor(TensorInfo {
                name: tensor.name.clone(),
                layer: tensor.layer,
                role: tensor.role.clone(),
                dimensions: dimensions(tensor),
            }),
            type_name: tensor.type_name.clone(),
            bytes: tensor.read_bytes(),
            kernel: None,
            conditions: Conditions::new(cache, self.harness.threads, self.scenario()),
            outcome,
        }
    }
}

pub(super) fn dimensions(tensor: &Tensor) -> Dimensions {
    Dimensions {
        experts: tensor.experts_used,
        rows: tensor.rows,
        cols: tensor.cols,
    }
}

fn key(tensor: &Tensor, product: &Product) -> (String, u32) {
    (tensor.name.clone(), product.shape.format.id)
}
