//! Compares the builds' tokens in pairs, with fresh workers for each start.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Decoder, unless_killed};
use crate::decode::Session;
use crate::record::{APART, Outcome, Pairing, Row, Scenario, UNTOLD, Variant};
use crate::run::paired::{self, Effort};
use crate::stats::{Calibrated, Executor, SampleFn, Start, add_start};
use crate::support::Interrupted;

/// The time allowed for each scenario, unless the user gives one. Each start loads the model again.
const TIME: Duration = Duration::from_secs(60);

impl Decoder<'_> {
    /// Compares each later build with the first, in all the scenarios that `sessions` were made for.
    pub(super) fn compare(&mut self, sessions: Vec<Session>, scenarios: &[Scenario]) {
        let jobs = scenarios.iter().filter_map(|&at| self.first_start(at));
        let (jobs, lines): (Vec<_>, Vec<_>) = jobs.unzip();
        if jobs.is_empty() {
            return;
        }
        let effort = Effort {
            time: self.plan.effort.time.or(Some(TIME * jobs.len() as u32)),
            ..self.plan.effort
        };
        let mut executor = DecodeExecutor {
            sessions,
            jobs,
            began: Instant::now(),
        };
        paired::compare(&mut executor, lines, effort, &mut self.log);
    }

    /// Makes a scenario's job and lines. The samples behind the builds' rows serve as the first start.
    fn first_start(&self, at: Scenario) -> Option<(Job, Vec<Pairing>)> {
        let tokens = self.plan.builds.iter().map(|build| self.token(build, at));
        let tokens: Vec<&Row> = tokens.collect::<Option<_>>()?;
        tokens.get(1)?;
        let names = Vec::from_iter(tokens.iter().map(|row| row.kernel_name()));
        let what = ("decode", &*tokens[0].type_name, Variant::Plain);
        let bytes = tokens.iter().find_map(|row| row.bytes).unwrap_or(0);
        let mut lines = paired::lines(self.log.run, what, (at, bytes), &names);
        let samples = |row: &&Row| match &row.outcome {
            Outcome::Ok(timing) if self.took_turns => Ok(timing.samples_us.clone()),
            Outcome::Ok(_) => Err(Outcome::Skipped(APART.into())),
            other => Err(other.clone()),
        };
        add_start(&mut lines, tokens.iter().map(samples).collect());
        // A build that could not be checked must not count as a job that the base does not take.
        for exclusion in lines.iter_mut().flat_map(|line| &mut line.exclusion) {
            exclusion.is_new |= exclusion.note.starts_with(UNTOLD);
        }
        let is_timed = tokens.iter().map(|row| row.timing().is_some()).collect();
        Some((Job { at, is_timed }, lines))
    }
}

struct Job {
    at: Scenario,
    /// For each build, whether it has a time to compare.
    is_timed: Vec<bool>,
}

/// Loads the builds afresh for each start of their comparison.
struct DecodeExecutor<'a> {
    sessions: Vec<Session<'a>>,
    jobs: Vec<Job>,
    began: Instant,
}

impl Executor for DecodeExecutor<'_> {
    fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    fn restart(&mut self) {
        self.sessions.iter_mut().for_each(Session::close);
    }

    fn run(&mut self, job: usize, sample: SampleFn) -> Start {
        let Job { at, is_timed } = &self.jobs[job];
        // These builds have fitted in memory together before, so they can load side by side.
        let timed = self.sessions.iter_mut().zip(is_timed).filter(|own| *own.1);
        timed.for_each(|(session, _)| session.begin_loading());
        let warm_up = |(session, is_timed): (&mut Session, &bool)| {
            ensure!(is_timed, "it has no time");
            session.warm_up(at.draft)
        };
        let warm = Vec::from_iter(self.sessions.iter_mut().zip(is_timed).map(warm_up));
        let sides = self.sessions.iter_mut().zip(&warm);
        let sides = sides.filter(|(_, warm)| warm.is_ok());
        let mut sides = Vec::from_iter(sides.map(|(timed, _)| Calibrated {
            passes: timed.steps(),
            timed,
        }));
        let mut times = sample(&mut sides).into_iter();
        let result =
            |warm: Result<()>| match warm.and_then(|()| times.next().expect("it was sampled")) {
                Err(error) if error.is::<Interrupted>() => Ok(Vec::new()),
                result => result.map_err(|error| unless_killed(error.into())),
            };
        warm.into_iter().map(result).collect()
    }
}
