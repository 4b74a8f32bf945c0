//! Every kernel on every tensor, one tensor at a time.

use std::collections::HashMap;

use super::contest::{ABOVE_ROOF, Contest, Entrant};
use super::roof::Yardstick;
use super::{Bench, Log, Plan};
use crate::backend::Job;
use crate::matrix::{Product, Shape};
use crate::model::Tensor;
use crate::observer::Unit;
use crate::record::{Cache, Outcome, Row};
use crate::verify::{Input, Reference};

/// The measuring of one bench, with what it has learnt about the model so far.
pub struct Survey<'a> {
    pub bench: &'a Bench,
    pub yardstick: Yardstick,
    pub plan: &'a Plan,
    /// By tensor name and type, under each of [`Self::inputs`].
    references: HashMap<(String, u32), Vec<Reference>>,
    /// For each shape and each of the bench's entries, its cold times; `None` if it was ever not ok.
    times: HashMap<Shape, Vec<Option<f64>>>,
}

impl<'a> Survey<'a> {
    pub fn new(bench: &'a Bench, yardstick: Yardstick, plan: &'a Plan) -> Self {
        Self {
            bench,
            yardstick,
            plan,
            references: HashMap::new(),
            times: HashMap::new(),
        }
    }

    pub fn start_model(&mut self) {
        self.references.clear();
    }

    pub(super) fn each_tensor(&mut self, tensors: &[&Tensor], log: &mut Log) {
        log.observer
            .stage("tensors", tensors.len() as u64, Unit::Items);
        for tensor in tensors {
            if log.observer.interrupted() {
                return;
            }
            let rows = self.rows(tensor, self.plan.hot);
            log.note_conditions(self.bench);
            log.add_rows(rows);
            log.observer.advance(1);
        }
    }

    pub fn inputs(&self, len: usize) -> [Input; 2] {
        Input::pair(len, self.plan.seed)
    }

    /// The tensor's product, with its references worked out, or why it cannot be measured.
    pub fn product(&mut self, tensor: &Tensor) -> Result<Product, String> {
        let product = tensor.product(self.plan.seed)?;
        let inputs = self.inputs(product.shape.x_len());
        let references = self.references.entry(key(tensor, &product));
        let references =
            references.or_insert_with(|| Reference::of(&product, &[&inputs[0].x, &inputs[1].x]));
        match references[0].first_non_finite() {
            Some(row) => Err(format!("non-finite weights, first in row {row}")),
            None => Ok(product),
        }
    }

    /// Holds a contest on products that came from [`Self::product`].
    pub fn hold(
        &mut self,
        tensors: &[&Tensor],
        job: &Job,
        entrants: Vec<Result<Entrant, Outcome>>,
        is_token: bool,
    ) -> Vec<Outcome> {
        let pairs = tensors.iter().zip(&job.products);
        let references = pairs.map(|(tensor, product)| &self.references[&key(tensor, product)][..]);
        let names = tensors.iter().map(|tensor| tensor.name.as_str());
        let policy = self.bench.policy;
        let contest = Contest {
            job,
            inputs: &self.inputs(job.x_len()),
            references: &references.collect::<Vec<_>>(),
            names: &names.filter(|_| is_token).collect::<Vec<_>>(),
            policy: if is_token { policy.headline() } else { policy },
        };
        contest.hold(self.bench, &mut self.yardstick, entrants)
    }

    pub fn job(&self, products: Vec<Product>, cache: Cache) -> Job {
        Job {
            products,
            cache,
            clock: self.bench.clock,
            chained: false,
        }
    }

    /// The index of our fastest kernel on this tensor's shape, measured now if it has not been.
    pub fn fastest(&mut self, tensor: &Tensor, shape: Shape) -> Option<usize> {
        if !self.times.contains_key(&shape) {
            self.rows(tensor, false);
        }
        let entries = self
            .bench
            .entries
            .iter()
            .filter(|entry| !entry.kernel.fuses);
        let timed = entries.zip(self.times.get(&shape)?);
        let ours = timed.filter(|(entry, _)| entry.kernel.origin.is_ours());
        let ok = ours.filter_map(|(entry, &us)| Some((entry.index, us?)));
        ok.min_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(index, _)| index)
    }

    fn rows(&mut self, tensor: &Tensor, hot: bool) -> Vec<Row> {
        let bench = self.bench;
        let row = |kernel: &str, cache, outcome| Row {
            tensor: tensor.name.clone(),
            layer: tensor.layer,
            role: tensor.role.clone(),
            type_name: tensor.type_name.clone(),
            rows: tensor.rows,
            cols: tensor.cols,
            experts: tensor.experts_used,
            bytes: tensor.read_bytes(),
            kernel: kernel.to_owned(),
            cache,
            threads: bench.threads,
            outcome,
        };
        let product = match self.product(tensor) {
            Ok(product) => product,
            Err(reason) => return vec![row("", Cache::Cold, Outcome::Skipped(reason))],
        };
        let entries = || bench.entries.iter().filter(|entry| !entry.kernel.fuses);
        let mut rows = Vec::new();
        for cache in [Cache::Cold].into_iter().chain(hot.then_some(Cache::Hot)) {
            let job = self.job(vec![product.clone()], cache);
            let entrants = entries().map(|e| Entrant::uniform(bench, e.backend, e.index, &job));
            let outcomes = self.hold(&[tensor], &job, entrants.collect(), false);
            let named = entries().zip(outcomes);
            rows.extend(named.map(|(entry, outcome)| row(&entry.kernel.name, cache, outcome)));
        }
        let totals = self.times.entry(product.shape);
        let totals = totals.or_insert_with(|| vec![Some(0.0); entries().count()]);
        for (total, row) in totals.iter_mut().zip(&rows) {
            *total = total
                .zip(row.timing())
                .map(|(total, timing)| total + timing.us);
        }
        rows
    }
}

fn key(tensor: &Tensor, product: &Product) -> (String, u32) {
    (tensor.name.clone(), product.shape.format.id)
}

impl Log<'_> {
    pub(super) fn add_rows(&mut self, rows: Vec<Row>) {
        if rows
            .iter()
            .any(|row| row.outcome.note().contains(ABOVE_ROOF))
        {
            self.warn(format!(
                "some cold rows are {ABOVE_ROOF} (see their notes): the roof is too low, or their \
                 weights were cached"
            ));
        }
        self.run.rows.extend(rows);
    }
}
