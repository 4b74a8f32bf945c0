//! Decides which builds are right in a scenario.
//!
//! A build is wrong only on evidence against itself: a node that is off from qgemv's f64 result, or
//! logits that differ from those that it gives node by node. Builds that pass and yet differ are in
//! dispute.

use super::{Decoder, Examined, Right};
use crate::backend::Unsupported;
use crate::decode::{DISPUTED, Expected, Session, Setting, UNRELATED, checked_steps};
use crate::llama::Build;
use crate::record::{Decode, Outcome};
use crate::support::{Interrupted, Observer};

/// For each build that has been asked, the logits of its CPU back end or why there are none.
#[derive(Default)]
pub struct References(Vec<(String, Result<Expected, Outcome>)>);

impl References {
    /// Returns a build's reference logits, computed on first use, or `None` if interrupted. One build's
    /// reference serves all the builds that agree with it, so most references are never computed.
    pub fn of(
        &mut self,
        build: &Build,
        (setting, drafts): (Setting, &[usize]),
        observer: &dyn Observer,
    ) -> Option<&Result<Expected, Outcome>> {
        if self.known(build).is_none() {
            let lengths = drafts.iter().map(|&draft| checked_steps(draft) * draft);
            let tokens = lengths.fold(checked_steps(1), usize::max);
            let own = match Session::reference(build, setting, tokens, observer) {
                Ok(own) => own.map_err(|fault| Outcome::Wrong(format!("on the CPU, {fault}"))),
                Err(error) if error.is::<Interrupted>() => return None,
                Err(error) if error.is::<Unsupported>() => Err(error.into()),
                Err(error) => Err(Outcome::Failed(format!(
                    "its CPU back end failed: {error:#}"
                ))),
            };
            self.0.push((build.label.clone(), own));
        }
        self.known(build)
    }

    fn known(&self, build: &Build) -> Option<&Result<Expected, Outcome>> {
        let own = self.0.iter().find(|(label, _)| *label == build.label);
        own.map(|(_, own)| own)
    }

    /// Asks the builds in turn until one has a reference.
    pub fn find(&mut self, builds: &[Build], what: (Setting, &[usize]), observer: &dyn Observer) {
        _ = (builds.iter()).any(|build| self.of(build, what, observer).is_none_or(Result::is_ok));
    }
}

impl<'a> Decoder<'a> {
    /// Gives a row to each build that is not right, and returns the others.
    pub(super) fn judge(&mut self, examined: Vec<Examined>, setting: Setting) -> Vec<Right> {
        let judged = examined.into_iter().map(|own| self.judge_one(own, setting));
        let right = Vec::from_iter(judged.flatten());
        let Some(dispute) = self.disputes.get(&self.at).cloned() else {
            return right;
        };
        // A build that ran in an earlier round, for lack of memory, has been timed already.
        let builds = self.plan.builds.iter().enumerate();
        for (index, build) in builds {
            let is_timed = self
                .token(build, self.at)
                .and_then(|row| row.timing())
                .is_some();
            if is_timed || right.iter().any(|own| own.index == index) {
                self.set_token(build, self.at, None, Outcome::Skipped(dispute.clone()));
            }
        }
        Vec::new()
    }

    fn judge_one(&mut self, own: Examined, setting: Setting) -> Option<Right> {
        let (plan, at, observer) = (self.plan, self.at, self.log.observer);
        let (build, logits) = (&plan.builds[own.index], &own.logits);
        let first = self
            .first_right
            .get(&at)
            .map(|(label, logits)| (*label, logits));
        let judge = |expected: &Expected| expected.judge(logits, first);
        let shared = self
            .references
            .0
            .iter()
            .find_map(|(_, own)| own.as_ref().ok());
        let mut verdict = shared.map(judge);
        let (is_cpu, mut reference_fault) = (plan.target.threads().is_some(), None);
        let is_flawed = self.references.known(build).is_some_and(Result::is_err);
        if is_flawed
            || verdict
                .as_ref()
                .is_none_or(|verdict| verdict.fault.is_some())
        {
            let drafts = Vec::from_iter(plan.drafts.iter());
            match self.references.of(build, (setting, &drafts), observer)? {
                Ok(expected) => verdict = Some(judge(expected)),
                // On a CPU the reference ran on the timed device, so its fault is the build's.
                Err(Outcome::Wrong(fault)) if is_cpu && verdict.is_some() => {
                    reference_fault = Some(fault.clone());
                }
                Err(flaw) if verdict.is_some() => {
                    self.log.warn(format!("{}: {}", build.label, flaw.note()))
                }
                Err(flaw) => {
                    let outcome = match flaw.clone() {
                        wrong @ Outcome::Wrong(_) if is_cpu => wrong,
                        refusal @ Outcome::Skipped(_) => refusal,
                        why => Outcome::Failed(format!("it cannot be checked: {}", why.note())),
                    };
                    self.set_token(build, at, None, outcome);
                    return None;
                }
            }
        }
        let mut verdict = verdict?;
        if verdict.check.control > UNRELATED / 10.0 {
            let warning = "rounding alone moves this model's logits so far that only a gross \
                fault shows in them; `qgemv check --ggml` finds finer ones";
            self.log.warn(warning.into());
        }
        verdict.check.vetted_nodes = own.survey.vetted.nodes;
        self.log.run.decodes.push(Decode {
            build: build.label.clone(),
            at,
            logits: verdict.check,
            profile: None,
        });
        if let Some(fault) = own
            .survey
            .vetted
            .fault
            .or(verdict.fault)
            .or(reference_fault)
        {
            self.set_token(build, at, None, Outcome::Wrong(fault));
            return None;
        }
        if let Some(difference) = verdict.dispute {
            self.disputes.entry(at).or_insert(format!(
                "{DISPUTED}: in {}, {difference}, but each agrees with qgemv's f64 results in its \
                 products, gated activations, attention and delta net. So they differ in another \
                 operation, which llama.cpp's test-backend-ops or a bisection will find",
                build.label
            ));
        }
        self.first_right
            .entry(at)
            .or_insert((&build.label, own.logits));
        Some(Right {
            index: own.index,
            at,
            bytes: own.survey.graph.weight_bytes()
                + own.survey.graph.state_bytes()
                + own.survey.cache_bytes,
        })
    }
}
