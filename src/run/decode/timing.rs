//! Times the builds that are right, and divides their tokens into parts.

use super::{Decoder, Right};
use crate::decode::{self, Session};
use crate::record::{DISTURBED, Decode, Outcome};
use crate::stats::{self, Calibrated};
use crate::support::{Interrupted, Unit};

/// A token that takes this many times the sum of its traced steps' medians was timed on a busy machine.
/// Tracing stops after each node, which only slows a CPU, and a stall hits few of the short steps.
const MOST_SCALE: f64 = 1.5;

/// How often a token is timed before qgemv gives up on a quiet machine.
const ATTEMPTS: usize = 3;

impl Decoder<'_> {
    /// Times in turn the builds of one scenario, whose sessions are warm.
    pub(super) fn time(&mut self, sessions: &mut [Session], right: &[Right]) {
        let sampler = self.harness.sampler.generation();
        let samples = (sampler.max_rounds * right.len()) as u64;
        self.log.observer.stage("decoding", samples, Unit::Items);
        let sides = sessions.iter_mut().enumerate();
        let sides = sides.filter(|(index, _)| right.iter().any(|own| own.index == *index));
        let mut sides = Vec::from_iter(sides.map(|(_, timed)| Calibrated {
            passes: timed.steps(),
            timed,
        }));
        let samples = self.monitor.sample(&mut sides, sampler);
        self.log.note_device_state(self.harness);
        for (own, samples) in right.iter().zip(samples) {
            let outcome = match samples {
                Ok(samples_us) => {
                    let steps = sessions[own.index].steps();
                    let mut timing = stats::timing(samples_us, steps, self.monitor.rate.gbps);
                    timing.nmse = self.record_of(own).logits.cpu;
                    Outcome::Ok(Box::new(timing))
                }
                Err(error) if error.is::<Interrupted>() => continue,
                Err(error) => Outcome::Failed(format!("{error:#}")),
            };
            self.set_token(
                &self.plan.builds[own.index],
                own.at,
                Some(own.bytes),
                outcome,
            );
        }
    }

    /// Traces the builds of one scenario, and times them again if that shows a disturbance.
    pub(super) fn divide(&mut self, sessions: &mut [Session], right: &[Right]) {
        for attempt in 1..=ATTEMPTS {
            self.log.observer.stage("tracing", 1, Unit::Items);
            let traced = right
                .iter()
                .map(|own| self.trace(&mut sessions[own.index], own));
            if traced.flatten().count() == 0 || attempt == ATTEMPTS {
                return;
            }
            self.monitor.await_quiet(self.harness.sampler);
            if right
                .iter()
                .all(|own| sessions[own.index].warm_up(own.at.draft).is_ok())
            {
                self.time(sessions, right);
            }
        }
    }

    /// Traces a token and adds the rows of its parts. If the token was timed on a busy machine,
    /// marks its row instead and returns `own`.
    fn trace<'r>(&mut self, session: &mut Session, own: &'r Right) -> Option<&'r Right> {
        let build = &self.plan.builds[own.index];
        let token = self
            .token(build, own.at)
            .filter(|_| !own.at.is_prompt())?
            .clone();
        let (label, mut timing) = (&build.label, token.timing()?.clone());
        let trace = session.trace(own.at.draft).inspect_err(|why| {
            if !why.is::<Interrupted>() {
                self.log
                    .warn(format!("{label}'s token has no parts: {why:#}"));
            }
        });
        let (parts, profile) = decode::divide(&self.plan.model, &token, &timing, &trace.ok()?);
        if profile.tied_bytes < profile.weight_bytes {
            let why = "some weights were in no launch's arguments, so their time is counted as \
                other work, or as untied";
            self.log.warn(format!("{label}: {why}"));
        }
        let is_disturbed = profile.scale > MOST_SCALE;
        if is_disturbed {
            timing.note = DISTURBED.into();
        }
        self.set_token(build, own.at, token.bytes, Outcome::Ok(Box::new(timing)));
        self.add_rows(if is_disturbed { Vec::new() } else { parts });
        self.record_of(own).profile = Some(profile);
        is_disturbed.then_some(own)
    }

    fn record_of(&mut self, own: &Right) -> &mut Decode {
        let (label, mut all) = (
            &self.plan.builds[own.index].label,
            self.log.run.decodes.iter_mut(),
        );
        let found = all.find(|decode| decode.build == *label && decode.at == own.at);
        found.expect("it has been judged")
    }
}
