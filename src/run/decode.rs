//! `decode`: checks, times and traces each build's real token.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, ensure};

use super::benchmark::ABOVE_ROOF;
use super::candidate::outcome_of;
use super::rivals::{self, Effort};
use super::{Harness, Log, Plan, RoofMonitor, Setup, Unfinished, empty_run};
use crate::backend::Target;
use crate::decode::{self, Build, Expected, Graph, Logits, NO_ROOM, Session, UNRELATED};
use crate::group::distinct;
use crate::measure::{Calibrated, Timed};
use crate::model::{Model, type_name};
use crate::observer::{Interrupted, Observer, Unit};
use crate::paired::{self, Arena, Sampler, Samples};
use crate::record::{
    Cache, Clock, Decode, Generation, Kernel, Outcome, Row, Run, Subject, Timing, Variant,
};
use crate::run::{Batches, Filter};
use crate::stats::Estimate;

const APART: &str = "the builds do not fit in memory together, so not all took turns";

/// What to decode, with what.
pub struct DecodePlan {
    pub model: Model,
    pub builds: Vec<Build>,
    pub target: Target,
    pub generation: Generation,
    pub batches: Batches,
    pub effort: Effort,
}

/// A build that is wrong or fails has a row that says why, and the others keep theirs.
pub fn decode(plan: &DecodePlan, observer: &dyn Observer) -> Result<Run> {
    let labels = distinct(plan.builds.iter().map(|build| &build.label));
    ensure!(
        labels.len() == plan.builds.len(),
        "give each build a label of its own: --ggml LABEL=DIR"
    );
    plan.model.check_files()?;
    // The first build measures the roof of a device that only ggml can drive.
    let driver = matches!(plan.target, Target::Ggml { .. }).then(|| plan.builds[0].clone().into());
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
    run.settings.generation = Some(plan.generation);
    let about = "llama.cpp's whole decode, through its libllama";
    let kernel = |label: &&String| Kernel::of_build(label, about, Variant::Plain);
    run.kernels = labels.iter().map(kernel).collect();

    let mut log = Log {
        run: &mut run,
        observer,
    };
    let (roof, monitor) = RoofMonitor::measure(&harness, &mut log)?;
    log.run.roofs.push(roof);
    let mut decoder = Decoder {
        plan,
        harness: &harness,
        monitor,
        log,
        batch: 1,
        first_right: None,
        took_turns: true,
    };
    for batch in plan.batches.iter().take_while(|_| !observer.interrupted()) {
        (decoder.batch, decoder.first_right, decoder.took_turns) = (batch, None, true);
        decoder.measure();
        decoder.compare();
    }
    decoder.monitor.conclude(decoder.log.run);
    let place = |label: &str| labels.iter().position(|known| *known == label);
    run.rows
        .sort_by_key(|row| (row.conditions.batch, place(row.kernel_name())));
    run.interrupted = observer.interrupted();
    match plan.model.check_files() {
        Ok(()) => Ok(run),
        Err(error) => Err(Unfinished::keep(run, error)),
    }
}

/// A build with the model loaded, which has generated once.
struct Loaded<'a> {
    build: &'a Build,
    session: Session,
    graph: Graph,
    logits: Logits,
}

/// The logits of the first CPU back end that is right, and why each one before it is not.
struct Reference<'a> {
    expected: Option<Expected>,
    rejected: Vec<(&'a Build, Outcome)>,
}

impl<'a> Reference<'a> {
    fn find(plan: &'a DecodePlan, batch: usize, observer: &dyn Observer) -> Self {
        let mut rejected = Vec::new();
        let mut builds = plan.builds.iter().take_while(|_| !observer.interrupted());
        let expected = builds.find_map(|build| {
            let outcome = match Session::reference(build, &plan.model, plan.target, batch) {
                Ok(Ok(expected)) => return Some(expected),
                Ok(Err(fault)) => Outcome::Wrong(fault),
                Err(error) => Outcome::Failed(format!("its CPU back end failed: {error:#}")),
            };
            rejected.push((build, outcome));
            None
        });
        Self { expected, rejected }
    }
}

struct Decoder<'a> {
    plan: &'a DecodePlan,
    harness: &'a Harness,
    monitor: RoofMonitor,
    log: Log<'a>,
    /// The one that is being measured.
    batch: usize,
    first_right: Option<(&'a str, Logits)>,
    /// Whether all builds were sampled in the same rounds.
    took_turns: bool,
}

impl<'a> Decoder<'a> {
    fn measure(&mut self) {
        let (plan, batch, observer) = (self.plan, self.batch, self.log.observer);
        let mut waiting: Vec<_> = plan.builds.iter().collect();
        let (reference, mut loaded) = std::thread::scope(|scope| {
            // While a GPU loads, the CPU has nothing else to do.
            let find = || Reference::find(plan, batch, observer);
            let beside = plan.target.threads().is_none().then(|| scope.spawn(find));
            let loaded = self.load(&mut waiting);
            observer.stage("reference logits", 1, Unit::Items);
            let join = |thread: std::thread::ScopedJoinHandle<_>| thread.join().expect("no panic");
            (beside.map_or_else(find, join), loaded)
        });
        while !observer.interrupted() {
            let checked = loaded.into_iter().map(|one| self.check(one, &reference));
            let right = checked.flatten().collect();
            self.time(right);
            if waiting.is_empty() {
                break;
            }
            self.log.warn(APART.into());
            self.took_turns = false;
            loaded = self.load(&mut waiting);
        }
    }

    /// Sets each later build against the first. Their tokens so far are the first start.
    fn compare(&mut self) {
        let (plan, run) = (self.plan, &*self.log.run);
        let token = |build: &Build| {
            let mut rows = run.rows.iter().filter(|row| row.subject == Subject::Decode);
            rows.find(|row| row.kernel_name() == build.label && row.conditions.batch == self.batch)
        };
        let tokens: Option<Vec<&Row>> = plan.builds.iter().map(token).collect();
        let Some(tokens) = tokens.filter(|tokens| tokens.len() > 1) else {
            return;
        };
        let names = Vec::from_iter(tokens.iter().map(|row| row.kernel_name()));
        let what = ("decode", &*tokens[0].type_name, Variant::Plain);
        let bytes = tokens.iter().find_map(|row| row.bytes).unwrap_or(0);
        let mut lines = rivals::lines(run, what, (self.batch, bytes), &names);
        let samples = |row: &&Row| match &row.outcome {
            Outcome::Ok(timing) if self.took_turns => Ok(timing.samples_us.clone()),
            Outcome::Ok(_) => Err(Outcome::Skipped(APART.into())),
            other => Err(other.clone()),
        };
        paired::record(&mut lines, tokens.iter().map(samples).collect());
        let mut arena = Restarts {
            plan,
            batch: self.batch,
            is_out: Vec::from_iter(tokens.iter().map(|row| row.timing().is_none())),
            observer: self.log.observer,
            began: Instant::now(),
        };
        // Each start loads the model again.
        let time = plan.effort.time.or(Some(Duration::from_secs(60)));
        let effort = Effort {
            time,
            ..plan.effort
        };
        rivals::settle(&mut arena, vec![lines], effort, &mut self.log);
    }

    /// Takes from `waiting` the builds that fit in memory together, and those that fail.
    fn load(&mut self, waiting: &mut Vec<&'a Build>) -> Vec<Loaded<'a>> {
        let (plan, observer) = (self.plan, self.log.observer);
        observer.stage("loading", waiting.len() as u64, Unit::Items);
        let mut loaded = Vec::new();
        for build in std::mem::take(waiting) {
            if observer.interrupted() {
                break;
            }
            let session = Session::open(
                build,
                &plan.model,
                plan.target,
                (plan.generation, self.batch),
            );
            match session.and_then(|mut session| Ok((session.warm_up()?, session))) {
                Ok(((peer, graph, logits), session)) => {
                    for warning in &peer.warnings {
                        self.log.warn(format!("{}: {warning}", peer.label));
                    }
                    self.log.run.peers.retain(|known| known.label != peer.label);
                    self.log.run.peers.push(peer);
                    if self.batch == 1
                        && let Some(difference) = decode::difference(&plan.model, &graph)
                    {
                        self.log.warn(difference);
                    }
                    loaded.push(Loaded {
                        build,
                        session,
                        graph,
                        logits,
                    });
                }
                Err(error) => match format!("{error:#}") {
                    why if !why.starts_with(NO_ROOM) => self.reject(build, Outcome::Failed(why)),
                    why if loaded.is_empty() => self.reject(build, Outcome::Skipped(why)),
                    _ => waiting.push(build),
                },
            }
            observer.advance(1);
        }
        loaded
    }

    /// Returns the build if its logits are right.
    fn check(&mut self, loaded: Loaded<'a>, reference: &Reference) -> Option<Loaded<'a>> {
        let label = loaded.build.label.as_str();
        let mut rejected = reference.rejected.iter();
        let own_fault = rejected.find(|(build, _)| build.label == label);
        let Some(expected) = &reference.expected else {
            let outcome = match own_fault?.1.clone() {
                wrong @ Outcome::Wrong(_) if self.plan.target.threads().is_some() => wrong,
                why => Outcome::Failed(format!("it cannot be checked, since {}", why.note())),
            };
            self.reject(loaded.build, outcome);
            return None;
        };
        if let Some((_, fault)) = own_fault {
            self.log.warn(format!("{label}: {}", fault.note()));
        }
        if expected.control > UNRELATED / 10.0 {
            let warning = "rounding alone moves this model's logits so far that only a gross \
                fault shows in them; `qgemv check --ggml` finds finer ones";
            self.log.warn(warning.into());
        }
        let first = self.first_right.as_ref();
        let (check, fault) = expected.judge(&loaded.logits, first.map(|(a, b)| (*a, b)));
        self.log.run.decodes.push(Decode {
            build: label.to_owned(),
            batch: self.batch,
            logits: check,
            profile: None,
        });
        if let Some(fault) = fault {
            self.reject(loaded.build, Outcome::Wrong(fault));
            return None;
        }
        self.first_right
            .get_or_insert_with(|| (label, loaded.logits.clone()));
        Some(loaded)
    }

    /// Times the builds in turn, and then traces each.
    fn time(&mut self, mut builds: Vec<Loaded>) {
        let (generation, observer) = (self.plan.generation, self.log.observer);
        let policy = self.harness.policy.generation();
        observer.stage(
            "decoding",
            policy.most_rounds() * builds.len() as u64,
            Unit::Items,
        );
        let mut turns: Vec<_> = (builds.iter_mut())
            .map(|loaded| Turn(&mut loaded.session, observer))
            .collect();
        let candidates = turns.iter_mut().map(|timed| Calibrated {
            timed,
            passes: generation.tokens,
        });
        let (samples, roof) = self.monitor.sample(candidates.collect(), policy);
        self.log.note_device_state(self.harness);
        observer.stage("tracing", builds.len() as u64, Unit::Items);
        for (loaded, samples) in builds.into_iter().zip(samples) {
            match samples {
                Ok(samples_us) => self.record(loaded, samples_us, roof.gbps),
                Err(error) if error.is::<Interrupted>() => {}
                Err(error) => self.reject(loaded.build, Outcome::Failed(format!("{error:#}"))),
            }
            observer.advance(1);
        }
    }

    /// Adds the token's row, and those of its parts.
    fn record(&mut self, loaded: Loaded, samples_us: Vec<f64>, roof_gbps: f64) {
        let (label, generation) = (&loaded.build.label, self.plan.generation);
        let mut decodes = self.log.run.decodes.iter();
        let index = decodes.rposition(|decode| decode.build == *label);
        let index = index.expect("it has been checked");
        let bytes = loaded.graph.weight_bytes() + loaded.graph.cache_bytes(generation);
        let estimate = Estimate::of(&samples_us);
        let is_above_roof = bytes as f64 / estimate.high / 1e3 > roof_gbps;
        let timing = Timing {
            us: estimate.median,
            us_low: estimate.low,
            us_high: estimate.high,
            samples_us,
            passes: generation.tokens,
            roof_gbps,
            nmse: self.log.run.decodes[index].logits.cpu,
            note: if is_above_roof { ABOVE_ROOF } else { "" }.into(),
            ..Timing::default()
        };
        let token = Row {
            bytes: Some(bytes),
            ..self.row(loaded.build, Outcome::Ok(Box::new(timing.clone())))
        };
        self.add_rows(vec![token.clone()]);
        if self.log.observer.interrupted() {
            return;
        }
        match loaded.session.trace() {
            Ok(trace) => {
                let (parts, profile) = decode::divide(&self.plan.model, &token, &timing, &trace);
                if profile.tied_bytes < profile.weight_bytes {
                    let why = "some weights were in no launch's arguments, so their time is \
                        counted as other work, or as untied";
                    self.log.warn(format!("{label}: {why}"));
                }
                self.add_rows(parts);
                self.log.run.decodes[index].profile = Some(profile);
            }
            Err(why) => self
                .log
                .warn(format!("{label}'s token has no parts: {why:#}")),
        }
    }

    fn reject(&mut self, build: &Build, outcome: Outcome) {
        let row = self.row(build, outcome);
        self.add_rows(vec![row]);
    }

    /// Drops them if the model has changed, since that is no build's fault.
    fn add_rows(&mut self, rows: Vec<Row>) {
        if self.plan.model.check_files().is_ok() {
            self.log.add_rows(rows);
        }
    }

    fn row(&self, build: &Build, outcome: Outcome) -> Row {
        Row {
            subject: Subject::Decode,
            type_name: type_name(&self.plan.model.gemvs()),
            bytes: None,
            kernel: Some(build.label.clone()),
            conditions: self.harness.conditions(Cache::Cold, self.batch),
            outcome,
        }
    }
}

/// Loads the builds afresh for each start of their comparison.
struct Restarts<'a> {
    plan: &'a DecodePlan,
    batch: usize,
    /// For each build, whether it has no time to compare.
    is_out: Vec<bool>,
    observer: &'a dyn Observer,
    began: Instant,
}

impl Arena for Restarts<'_> {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn sample(&mut self, _: usize, sampler: &mut Sampler) -> Samples {
        let plan = self.plan;
        let open = |(build, &is_out): (&Build, &bool)| {
            ensure!(!is_out, "it has no time");
            let mut session = Session::open(
                build,
                &plan.model,
                plan.target,
                (plan.generation, self.batch),
            )?;
            session.warm_up().map(|_| session)
        };
        let mut sessions = Vec::from_iter(plan.builds.iter().zip(&self.is_out).map(open));
        let turn = |session| Turn(session, self.observer);
        let mut turns = Vec::from_iter(sessions.iter_mut().flatten().map(turn));
        let passes = plan.generation.tokens;
        let mut sides = Vec::from_iter(turns.iter_mut().map(|timed| Calibrated { timed, passes }));
        let mut times = sampler.rounds(&mut sides).into_iter();
        let result = |session: Result<Session>| match session
            .and_then(|_| times.next().expect("it was sampled"))
        {
            Err(error) if error.is::<Interrupted>() => Ok(Vec::new()),
            result => result.map_err(outcome_of),
        };
        sessions.into_iter().map(result).collect()
    }
}

/// A build's turns, which show as progress and stop at an interruption.
struct Turn<'a>(&'a mut Session, &'a dyn Observer);

impl Timed for Turn<'_> {
    fn set_passes(&mut self, wanted: usize) -> Result<usize> {
        self.0.set_passes(wanted)
    }

    fn run(&mut self) -> Result<Duration> {
        if self.1.interrupted() {
            return Err(Error::new(Interrupted));
        }
        self.1.advance(1);
        self.0.run()
    }
}
