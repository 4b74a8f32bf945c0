//! Vetting: checks a real graph's nodes against qgemv's f64 results, so no build is its own judge.
//!
//! The graph is stopped after every node. A product, a gated activation, attention or a gated delta
//! net is then computed again from the inputs that the build really gave it. A node in a form that
//! is not known here is passed over.

mod results;

use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;

use super::api::Tensor;
use super::model::Model;
use super::protocol::Vetted;
use crate::stats::median;

/// The multiplications to spend on a node, on average. A costlier node is vetted only now and then.
const EFFORT: f64 = 4e4;

/// One result may reach this many times its allowance, if the median of its kind is within one.
const STRAY: f64 = 8.0;

/// The factor on allowances on a GPU, whose kernels round more: they add in f16, for example.
const ON_A_GPU: f64 = 4.0;

/// Some values that a node has computed, and what they should be.
struct Sample {
    got: Vec<f32>,
    wanted: Vec<f64>,
    /// The NMSE that rounding can explain.
    allowance: f64,
    /// Which part of the node the values are, as words that go into the fault's message.
    place: String,
}

pub struct Vet<'a> {
    model: &'a Model,
    rng: Rng,
    /// The forms of node seen in this step. The first node of each form is vetted, whatever it costs.
    forms: HashSet<(i32, [u32; 2], [i64; 4])>,
    /// For each kind of node: each result's NMSE divided by its allowance.
    errors: BTreeMap<String, Vec<f64>>,
    found: Vetted,
}

impl<'a> Vet<'a> {
    pub fn new(model: &'a Model) -> Self {
        Self {
            model,
            rng: Rng::with_seed(0),
            forms: HashSet::new(),
            errors: BTreeMap::new(),
            found: Vetted::default(),
        }
    }

    pub fn begin_step(&mut self) {
        self.forms.clear();
    }

    /// A `Watcher` that vets nodes. It stops after every node, or a node's inputs might be fused away.
    pub fn watch(&mut self, node: &Tensor, computed: bool) -> bool {
        if computed {
            let samples = self.samples(node).unwrap_or_default();
            self.found.nodes += usize::from(!samples.is_empty());
            samples.iter().for_each(|own| self.judge(node, own));
        }
        self.model.api.computes(node)
    }

    /// Decides whether to vet `node`, which would take `cost` multiplications. `None` means no.
    fn chooses(&mut self, node: &Tensor, cost: usize) -> Option<()> {
        let types = [0, 1].map(|index| node.source(index).map_or(0, |own| own.type_id));
        let is_new = self.forms.insert((node.op, types, node.ne));
        (is_new || self.rng.f64() * cost as f64 <= EFFORT).then_some(())
    }

    fn judge(&mut self, node: &Tensor, sample: &Sample) {
        // Inputs that are not finite are the fault of an earlier node.
        let energy: f64 = sample.wanted.iter().map(|value| value * value).sum();
        if !energy.is_normal() || energy < 1e-12 {
            return;
        }
        let got = sample.got.iter().copied().map(f64::from);
        let nmse = crate::verify::nmse(got.zip(sample.wanted.iter().copied()));
        let allowed = sample.allowance * self.model.threads.as_ref().map_or(ON_A_GPU, |_| 1.0);
        let (api, [_, second, third, _]) = (self.model.api, node.ne);
        let kind = format!("{} of {}x{second}x{third}", api.describe(node), node.ne[0]);
        if nmse > STRAY * allowed {
            self.found.fault.get_or_insert(format!(
                "its node {} ({kind}) is off by an NMSE of {nmse:.1e} from qgemv's f64 result{}, \
                 where rounding explains {allowed:.1e}",
                node.name(),
                sample.place
            ));
        }
        self.errors.entry(kind).or_default().push(nmse / allowed);
    }

    pub fn conclude(mut self) -> Vetted {
        let kinds = self.errors.iter().filter(|(_, errors)| errors.len() >= 3);
        let mut medians = kinds.map(|(kind, errors)| (kind, median(errors)));
        if let Some((kind, times)) = medians.find(|(_, times)| *times > 1.0) {
            self.found.fault.get_or_insert(format!(
                "most of its results for {kind} are off from qgemv's f64 results, by {times:.1} \
                 times the NMSE that rounding explains"
            ));
        }
        self.found
    }
}
