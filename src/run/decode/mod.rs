//! `decode`: checks, times and traces each build's real token.

mod compare;
mod judge;
mod timing;

use std::collections::HashMap;

use anyhow::{Result, ensure};
use itertools::iproduct;

use self::judge::References;
use super::paired::Effort;
use super::{Harness, Log, Plan, RoofMonitor, Setup, Unfinished, empty_run};
use crate::backend::{Target, Unsupported};
use crate::decode::{self, KvRows, Logits, Place, Session, Setting, Survey};
use crate::external::External;
use crate::llama::Build;
use crate::model::{Model, type_name};
use crate::record::{
    APART, Cache, Clock, Conditions, Generation, Kernel, KvCache, Outcome, Peer, Row, Run,
    Scenario, Subject, UNTOLD, Variant,
};
use crate::run::{Batches, Filter};
use crate::support::{Interrupted, Observer, UNCONFIRMED, Unit, distinct};

/// Turns a SIGKILL into a skip: a worker killed for its memory has shown nothing about its build.
fn unless_killed(outcome: Outcome) -> Outcome {
    match outcome {
        Outcome::Failed(why) if why.contains("SIGKILL") => {
            Outcome::Skipped(format!("{UNTOLD} whether it is right: {why}"))
        }
        other => other,
    }
}

/// The model, builds and scenarios of a run of real decode.
pub struct DecodePlan {
    pub model: Model,
    pub builds: Vec<Build>,
    pub target: Target,
    /// The decode steps in one sample.
    pub tokens: usize,
    pub caches: Vec<KvCache>,
    pub batches: Batches,
    /// The tokens that each sequence has in a step.
    pub drafts: Batches,
    /// The length of a prompt to time as well, with the first of `caches`.
    pub prompt: Option<usize>,
    pub effort: Effort,
}

impl DecodePlan {
    fn scenarios(&self) -> Vec<Scenario> {
        let steps = iproduct!(&self.caches, self.batches.iter(), self.drafts.iter());
        let prompt = self
            .caches
            .first()
            .zip(self.prompt)
            .map(|(kv, length)| (kv, 1, length));
        let scenario = |(&kv, batch, draft)| Scenario {
            kv: Some(kv),
            batch,
            draft,
        };
        steps.chain(prompt).map(scenario).collect()
    }
}

/// Carries out `plan`. A build that is wrong or fails gets a row that says why, and the others go on.
pub fn decode(plan: &DecodePlan, observer: &dyn Observer) -> Result<Run> {
    let labels = distinct(plan.builds.iter().map(|build| &build.label));
    ensure!(
        labels.len() == plan.builds.len(),
        "give each build a label of its own: --ggml LABEL=DIR"
    );
    plan.model.check_files()?;
    // The first build measures the roof of a device that only ggml can drive.
    let first = External::Ggml(plan.builds[0].clone());
    let driver = matches!(plan.target, Target::Ggml { .. }).then_some(first);
    let harness = Harness::open(&Setup {
        target: plan.target,
        externals: Vec::from_iter(driver),
        kernels: Filter::default(),
        clock: Some(Clock::Host),
    })?;
    let named = Plan {
        command: "decode",
        models: vec![plan.model.clone()],
        ..Plan::default()
    };
    let mut run = empty_run(&named, &harness);
    run.settings.generation = plan.caches.first().map(|kv| Generation {
        tokens: plan.tokens,
        depth: kv.depth,
    });
    let about = "llama.cpp's whole decode, through its libllama";
    let kernel = |label: &&String| Kernel::of_build(label, about, Variant::Plain);
    run.kernels = labels.iter().map(kernel).collect();

    let mut log = Log {
        run: &mut run,
        observer,
    };
    let monitor = RoofMonitor::measure(&harness, &mut log)?;
    let mut decoder = Decoder {
        plan,
        harness: &harness,
        monitor,
        log,
        at: Scenario::default(),
        references: References::default(),
        disputes: HashMap::new(),
        first_right: HashMap::new(),
        took_turns: true,
    };
    // The scenarios of a group share each build's worker, and its filled cache.
    let mut scenarios = plan.scenarios();
    scenarios.sort_by_key(|at| (at.kv.map(|kv| kv.cache_type), at.batch, *at));
    for group in scenarios.chunk_by(|a, b| (a.kv, a.batch) == (b.kv, b.batch)) {
        if !observer.interrupted()
            && let Err(error) = decoder.measure(group)
        {
            return Err(Unfinished::keep(run, error));
        }
    }
    decoder.monitor.conclude(decoder.log.run);
    decoder.log.note_rows();
    let place = |label: &str| labels.iter().position(|known| *known == label);
    run.rows
        .sort_by_key(|row| (row.conditions.scenario(), place(row.kernel_name())));
    run.interrupted = observer.interrupted();
    match plan.model.check_files() {
        Ok(()) => Ok(run),
        Err(error) => Err(Unfinished::keep(run, error)),
    }
}

/// A build that has generated once in the present scenario.
struct Examined {
    /// The index among the plan's builds.
    index: usize,
    survey: Survey,
    logits: Logits,
}

/// A build that is right in a scenario.
struct Right {
    index: usize,
    at: Scenario,
    /// The bytes of weights, state and KV cache that one step reads.
    bytes: u64,
}

struct Decoder<'a> {
    plan: &'a DecodePlan,
    harness: &'a Harness,
    monitor: RoofMonitor,
    log: Log<'a>,
    /// The scenario that is being measured.
    at: Scenario,
    /// The reference logits, which hold for every depth and draft.
    references: References,
    first_right: HashMap<Scenario, (&'a str, Logits)>,
    disputes: HashMap<Scenario, String>,
    /// Whether all builds were sampled in the same rounds.
    took_turns: bool,
}

impl<'a> Decoder<'a> {
    /// Measures scenarios that differ only in their draft.
    fn measure(&mut self, scenarios: &[Scenario]) -> Result<()> {
        let (plan, observer) = (self.plan, self.log.observer);
        let setting = Setting {
            model: &plan.model,
            target: plan.target,
            steps: plan.tokens,
            kv: scenarios[0].kv.unwrap_or_default(),
            batch: scenarios[0].batch,
        };
        let without_depth = |at: Scenario| (at.kv.map(|kv| kv.cache_type), at.batch);
        if without_depth(self.at) != without_depth(scenarios[0]) {
            self.references = References::default();
        }
        let session = |build| Session::new(build, setting, observer);
        let mut sessions: Vec<_> = plan.builds.iter().map(session).collect::<Result<_>>()?;
        (self.first_right, self.took_turns) = (HashMap::new(), true);
        sessions.iter_mut().for_each(Session::begin_loading);
        // A build that has to wait for memory gets no row in this round, and is tried again in the next.
        for round in 0..=plan.builds.len() * scenarios.len() {
            let mut timed = Vec::new();
            for &at in scenarios {
                let is_done = plan
                    .builds
                    .iter()
                    .all(|build| self.token(build, at).is_some());
                if is_done || observer.interrupted() || plan.model.check_files().is_err() {
                    continue;
                }
                self.at = at;
                let examined = self.examine_beside_reference(&mut sessions, setting, round);
                if round > 0 && !examined.is_empty() {
                    self.log.warn(APART.into());
                    self.took_turns = false;
                }
                let right = self.judge(examined, setting);
                if !right.is_empty() {
                    self.time(&mut sessions, &right);
                    timed.push(right);
                }
            }
            timed
                .iter()
                .for_each(|right| self.divide(&mut sessions, right));
            sessions.iter_mut().for_each(Session::close);
        }
        scenarios.iter().for_each(|&at| self.blame_refusals(at));
        self.compare(sessions, scenarios);
        Ok(())
    }

    fn examine_beside_reference(
        &mut self,
        sessions: &mut [Session],
        setting: Setting,
        round: usize,
    ) -> Vec<Examined> {
        let (plan, observer) = (self.plan, self.log.observer);
        let (mut references, drafts) = (
            std::mem::take(&mut self.references),
            Vec::from_iter(plan.drafts.iter()),
        );
        let mut find = || references.find(&plan.builds, (setting, &drafts), observer);
        let examined = std::thread::scope(|scope| {
            // While a GPU loads, the CPU has nothing else to do.
            if plan.target.threads().is_none() {
                scope.spawn(&mut find);
            }
            let examined = self.examine(sessions, round);
            observer.stage("reference logits", 1, Unit::Items);
            examined
        });
        find();
        self.references = references;
        examined
    }

    /// Turns a build's refusal of the model into a failure if another build runs the model, unless the
    /// cause is that qgemv does not know the build. A model that no build takes is bad input instead.
    fn blame_refusals(&mut self, at: Scenario) {
        let run = &mut *self.log.run;
        if run.decodes.iter().any(|decode| decode.at == at) {
            let rows = run.rows.iter_mut();
            for row in rows.filter(|row| row.conditions.scenario() == at) {
                if let Outcome::Skipped(why) = &row.outcome
                    && !why.starts_with(UNCONFIRMED)
                    && !why.starts_with(UNTOLD)
                {
                    row.outcome = Outcome::Failed(why.clone());
                }
            }
        }
    }

    /// Examines the builds that have no row yet. A build that refuses the model while others hold
    /// memory waits for a later round, since only a try by itself shows whether memory was the cause.
    fn examine(&mut self, sessions: &mut [Session], round: usize) -> Vec<Examined> {
        let mut examined = Vec::new();
        for (index, build) in self.plan.builds.iter().enumerate() {
            if self.token(build, self.at).is_some() {
                continue;
            }
            match sessions[index].examine(self.at.draft) {
                Ok((peer, survey, logits)) => {
                    self.note(peer, &survey, &logits);
                    examined.push(Examined {
                        index,
                        survey,
                        logits,
                    });
                }
                Err(error) => {
                    sessions[index].close();
                    // In the first round the builds load side by side.
                    let is_crowded =
                        (round == 0 && sessions.len() > 1) || sessions.iter().any(Session::is_open);
                    let waits = error.is::<Unsupported>() && is_crowded;
                    if !waits && !error.is::<Interrupted>() {
                        self.set_token(build, self.at, None, error.into());
                    }
                }
            }
        }
        examined
    }

    /// A build's row for its whole token.
    fn token(&self, build: &Build, at: Scenario) -> Option<&Row> {
        let mut tokens = (self.log.run.rows.iter()).filter(|row| row.subject == Subject::Decode);
        tokens.find(|row| row.kernel_name() == build.label && row.conditions.scenario() == at)
    }

    /// Records a build, and warns of whatever was unexpected in its graphs.
    fn note(&mut self, peer: Peer, Survey { graph, .. }: &Survey, logits: &Logits) {
        let mut warnings = peer.warnings.clone();
        if logits.draft > 1 && !self.at.is_prompt() && logits.rolled_back.is_empty() {
            let warning = "llama.cpp cannot roll a draft back in this model, so every draft is \
                kept, and no logits after a rollback are checked";
            warnings.push(warning.into());
        }
        if logits.kv_rows == KvRows::Missed {
            let warning = "this build can give attention `kv_rows`, but does not for this model and \
                device, or LLAMA_KV_ROWS_DISABLE is set; so that form of attention is not checked";
            warnings.push(warning.into());
        }
        let left = Vec::from_iter(graph.gemvs().filter(|gemv| gemv.place != Place::Device));
        if let Some(first) = left
            .first()
            .filter(|_| self.plan.target.threads().is_none())
        {
            warnings.push(format!(
                "llama.cpp keeps {} of the multiplied tensors in the host's memory, such as {}",
                left.len(),
                first.name
            ));
        }
        for warning in warnings {
            self.log.warn(format!("{}: {warning}", peer.label));
        }
        self.log.run.peers.retain(|known| known.label != peer.label);
        self.log.run.peers.push(peer);
        if self.at.tokens() == 1
            && let Some(difference) = decode::difference(&self.plan.model, graph)
        {
            self.log.warn(difference);
        }
    }

    /// Replaces whatever rows a build has in a scenario.
    fn set_token(&mut self, build: &Build, at: Scenario, bytes: Option<u64>, outcome: Outcome) {
        let is_own =
            |row: &Row| row.kernel_name() == build.label && row.conditions.scenario() == at;
        self.log.run.rows.retain(|row| !is_own(row));
        self.add_rows(vec![Row {
            subject: Subject::Decode,
            type_name: type_name(&self.plan.model.gemvs()),
            bytes,
            kernel: Some(build.label.clone()),
            conditions: Conditions::new(Cache::Cold, self.plan.target.threads(), at),
            outcome: unless_killed(outcome),
        }]);
    }

    /// Adds rows to the run, unless the model's files have changed, which is no build's fault.
    fn add_rows(&mut self, rows: Vec<Row>) {
        if self.plan.model.check_files().is_ok() {
            self.log.run.rows.extend(rows);
        }
    }
}
