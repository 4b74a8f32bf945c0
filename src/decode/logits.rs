//! Decides whether a build's logits are right.
//!
//! Rounding grows through the layers, by a factor that depends on the model, so no fixed bound
//! will do. The control is the CPU back end against itself, with noise of the size of int8 rounding
//! added to every GEMV. A build may be a few times as far off as that.

use std::iter::zip;

use itertools::Itertools;

use crate::llama::decode::protocol::{CHECKED_TOKENS, KvRows};
use crate::record::{Agreement, LogitsCheck};
use crate::stats::median;
use crate::verify::nmse;

/// How many times the control's NMSE is allowed. llama.cpp's q4_0 on CUDA takes about two, since
/// its blocks' offsets meet a sum of x from before the rounding.
const LEEWAY: f64 = 8.0;

/// An NMSE at which one token's logits have little to do with the right ones.
pub const UNRELATED: f64 = 0.5;

/// A build's logits. Each list is ordered by position, and within a position by sequence.
#[derive(Clone)]
pub struct Logits {
    /// The number of tokens that each sequence has in a step.
    pub draft: usize,
    /// The first tokens after an empty cache.
    pub first: Vec<f32>,
    /// The first tokens again, in steps that also had tokens which were then rejected. It may be empty.
    pub rolled_back: Vec<f32>,
    /// The last tokens of the generation.
    pub last: Vec<f32>,
    /// The last tokens again, from the run in which the graph was computed and vetted node by node.
    pub vetted: Vec<f32>,
    /// The first sequence's first tokens again, for each way in which a server treats a sequence.
    pub served: Vec<(String, Vec<f32>)>,
    pub kv_rows: KvRows,
}

pub struct Verdict {
    pub check: LogitsCheck,
    /// What shows that the build is wrong.
    pub fault: Option<String>,
    /// How the build differs from the first build, which does not show which of them is wrong.
    pub dispute: Option<String>,
}

/// The CPU back end's logits for the first tokens.
pub struct Expected {
    logits: Vec<f32>,
    vocabulary: usize,
    batch: usize,
    control: f64,
    /// The control for logits that any batch has contributed to. It is larger only for f8_e4m3.
    of_batches: f64,
}

impl Expected {
    /// Computes the controls. The first two of `noisy` set the control for a lone token, and all of
    /// them set the control for batches.
    pub fn new(logits: Vec<f32>, noisy: &[Vec<f32>], batch: usize) -> Result<Self, String> {
        let vocabulary = noisy[0].len() / CHECKED_TOKENS / batch;
        let errors = (noisy.iter())
            .map(|noisy| Errors::of(noisy, &logits[..noisy.len()], vocabulary).mean());
        let worst = |count| {
            let worst = errors.clone().take(count).max_by(f64::total_cmp);
            let worst = worst.filter(|control| control.is_finite());
            worst.ok_or("its logits are not finite, or all zero")
        };
        let of_batches = worst(noisy.len())?;
        let control = if batch == 1 { worst(2)? } else { of_batches };
        Ok(Self {
            logits,
            vocabulary,
            batch,
            control,
            of_batches,
        })
    }

    /// Judges the logits `own`. `first` has the label and logits of the first build that passed.
    pub fn judge(&self, own: &Logits, first: Option<(&str, &Logits)>) -> Verdict {
        let vocabulary = self.vocabulary;
        let of = |got: &[f32], wanted| Errors::of(got, wanted, vocabulary);
        let of_cpu = |got: &[f32]| of(got, &self.logits[..got.len().min(self.logits.len())]);
        let [cpu, rolled_back] = [&own.first, &own.rolled_back].map(|got| of_cpu(got));
        let vetted = of(&own.last, &own.vetted);
        let [early, late] = first.map_or_else(Default::default, |(_, first)| {
            [of(&own.first, &first.first), of(&own.last, &first.last)]
        });
        let steps = self.logits.chunks(vocabulary).step_by(self.batch);
        let alone = Vec::from_iter(steps.take(CHECKED_TOKENS)).concat();
        let served = own
            .served
            .iter()
            .map(|(name, logits)| (name, of(logits, &alone)));
        let served = Vec::from_iter(served);
        let worst = served
            .iter()
            .map(|(_, errors)| errors.mean())
            .max_by(f64::total_cmp);
        let finite = |errors: &Errors| Some(errors.mean()).filter(|nmse| nmse.is_finite());
        // A draft is a batch. The last tokens always use `of_batches`, as they may follow a prompt.
        let control = if own.draft > 1 {
            self.of_batches
        } else {
            self.control
        };
        let off = |errors: &Errors, control: f64, whose: &str| {
            (!errors.are_within(control, self.batch, own.draft)).then(|| {
                let nmse = errors.mean();
                format!("its logits differ from {whose} by an NMSE of {nmse:.1e}, and the control is {control:.1e}")
            })
        };
        let is_finite = own
            .first
            .iter()
            .chain(&own.last)
            .all(|logit| logit.is_finite());
        let fault = (!is_finite).then(|| "its logits are not finite".into());
        let fault = fault
            .or(off(&cpu, control, "the CPU back end's"))
            .or(off(
                &rolled_back,
                control,
                "the CPU back end's, once a draft is rolled back,",
            ))
            .or(off(
                &vetted,
                self.of_batches,
                "those that it gives node by node",
            ))
            .or(self.fault_in_serving(&served));
        let whose = format!("{}'s", first.map_or("", |(label, _)| label));
        let at_end = format!("{whose} at the end of the generation");
        Verdict {
            fault,
            dispute: off(&early, control, &whose).or(off(&late, self.of_batches, &at_end)),
            check: LogitsCheck {
                control,
                cpu: finite(&cpu),
                rolled_back: finite(&rolled_back),
                first: finite(&early),
                first_at_end: finite(&late),
                served: worst.filter(|nmse| nmse.is_finite()),
                kv_rows: own.kv_rows == KvRows::Reached,
                vetted: finite(&vetted),
                vetted_nodes: 0,
                with_cpu: agreement(&own.first, &self.logits, vocabulary),
                with_first: first
                    .and_then(|(_, first)| agreement(&own.last, &first.last, vocabulary)),
            },
        }
    }

    /// A message that names every use of the shared cache in which the logits are off, if there is any.
    fn fault_in_serving(&self, served: &[(&String, Errors)]) -> Option<String> {
        let off = (served.iter()).filter(|(_, errors)| !errors.are_within(self.of_batches, 1, 1));
        let off = off.map(|(name, errors)| format!("{name} (NMSE {:.1e})", errors.mean()));
        let uses = Vec::from_iter(off).join(", or ");
        (!uses.is_empty()).then(|| {
            format!(
                "in a cache that sequences share, as in llama-server, a sequence gets other logits \
                 than in a cache of its own when it is {uses}; the control is {:.1e}",
                self.of_batches
            )
        })
    }
}

/// The NMSE of each token's logits, with infinity in place of NaN.
#[derive(Default)]
struct Errors(Vec<f64>);

impl Errors {
    fn of(got: &[f32], wanted: &[f32], vocabulary: usize) -> Self {
        if got.len() != wanted.len() {
            return Self(vec![f64::INFINITY]);
        }
        let tokens = got.chunks(vocabulary).zip(wanted.chunks(vocabulary));
        let errors = tokens.map(|(got, wanted)| nmse(wide(got).zip(wide(wanted))));
        Self(errors.collect())
    }

    fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// Whether the errors pass. Each sequence's median must be within the limit. A token that meets a
    /// near tie between experts may exceed it, but the same place of a draft may not do so in every step.
    fn are_within(&self, control: f64, batch: usize, draft: usize) -> bool {
        let limit = LEEWAY * control;
        let of_sequence = |first| Vec::from_iter(self.0.iter().copied().skip(first).step_by(batch));
        let at_place = |place| self.0.iter().skip(place).step_by(batch * draft);
        let is_off = |place| at_place(place).filter(|&&nmse| nmse > limit).count();
        self.0.iter().all(|&nmse| nmse <= limit.max(UNRELATED))
            && (0..batch * draft).all(|place| is_off(place) < at_place(place).count().max(3))
            && (0..batch.min(self.0.len())).all(|sequence| median(&of_sequence(sequence)) <= limit)
    }
}

fn wide(floats: &[f32]) -> impl Iterator<Item = f64> {
    floats.iter().copied().map(f64::from)
}

fn agreement(got: &[f32], wanted: &[f32], vocabulary: usize) -> Option<Agreement> {
    let top = |logits: &[f32]| wide(logits).position_max_by(f64::total_cmp);
    let log_softmax = |logits: &[f32]| {
        let most = wide(logits).fold(f64::MIN, f64::max);
        let total = most
            + wide(logits)
                .map(|logit| (logit - most).exp())
                .sum::<f64>()
                .ln();
        Vec::from_iter(wide(logits).map(|logit| logit - total))
    };
    let (mut sum, count) = (
        Agreement { kl: 0.0, top1: 0.0 },
        (got.len() / vocabulary) as f64,
    );
    for (got, wanted) in zip(got.chunks(vocabulary), wanted.chunks(vocabulary)) {
        let terms = zip(log_softmax(wanted), log_softmax(got)).map(|(p, q)| p.exp() * (p - q));
        sum.kl += terms.sum::<f64>() / count;
        sum.top1 += f64::from(top(got) == top(wanted));
    }
    sum.top1 /= count;
    (sum.kl.is_finite() && count > 0.0).then_some(sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Logits for a vocabulary of two, with each token's too large by its entry in `shares`.
    fn off_by(shares: [f32; CHECKED_TOKENS]) -> Vec<f32> {
        shares.iter().flat_map(|share| [1.0 + share; 2]).collect()
    }

    fn unserved(first: Vec<f32>, last: Vec<f32>) -> Logits {
        Logits {
            draft: 1,
            rolled_back: Vec::new(),
            first,
            vetted: last.clone(),
            last,
            served: Vec::new(),
            kv_rows: KvRows::Absent,
        }
    }

    fn fault(first: [f32; CHECKED_TOKENS], last: f32) -> Option<String> {
        let logits = |first, last| unserved(off_by(first), off_by([last; CHECKED_TOKENS]));
        let expected = Expected::new(off_by([0.0; 8]), &[off_by([0.01; 8])], 1).unwrap();
        let stock = logits([0.0; 8], 0.0);
        let verdict = expected.judge(&logits(first, last), Some(("stock", &stock)));
        verdict.fault.or(verdict.dispute)
    }

    #[test]
    fn the_control_sets_the_bound() {
        assert_eq!(fault([0.028; 8], 0.028), None);
        assert!(fault([0.029; 8], 0.0).unwrap().contains("CPU back end's"));
        assert!(
            fault([0.0; 8], 0.029)
                .unwrap()
                .contains("stock's at the end")
        );
    }

    #[test]
    fn kl_divergence_and_top_1_are_those_of_the_distributions() {
        // The same distribution, and then 3/4 and 1/4 for 1/4 and 3/4.
        let third = 3f32.ln();
        let own = agreement(&[5.0, 6.0, third, 0.0], &[1.0, 2.0, 0.0, third], 2).unwrap();
        assert!((own.kl - 3f64.ln() / 4.0).abs() < 1e-6 && own.top1 == 0.5);
    }

    #[test]
    fn one_wrong_sequence_in_a_batch_is_not_outvoted() {
        let steps = |shares| off_by(shares).repeat(CHECKED_TOKENS);
        let expected = Expected::new(steps([0.0; 8]), &[steps([0.01; 8])], 8).unwrap();
        let fault = |share| {
            let first = steps([0.0, 0.0, 0.0, 0.0, 0.0, share, 0.0, 0.0]);
            let last = first.clone();
            expected.judge(&unserved(first, last), None).fault
        };
        assert_eq!(fault(0.028), None);
        assert!(fault(0.029).is_some());
    }

    #[test]
    fn one_wrong_place_in_a_draft_is_not_outvoted_and_a_rollback_is_named() {
        let steps = |shares| off_by(shares).repeat(3);
        let expected = Expected::new(steps([0.0; 8]), &[off_by([0.01; 8])], 1).unwrap();
        let fault = |first, rolled_back| {
            let own = Logits {
                draft: 8,
                rolled_back: off_by([rolled_back; 8]),
                ..unserved(steps(first), Vec::new())
            };
            expected.judge(&own, None).fault
        };
        assert_eq!(fault([0.028; 8], 0.028), None);
        assert!(fault([0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.029], 0.0).is_some());
        assert!(fault([0.0; 8], 0.029).unwrap().contains("rolled back"));
    }

    #[test]
    fn a_coarser_rounding_of_batches_excuses_a_server_and_not_a_lone_token() {
        let noisy = [0.01, 0.01, 0.05, 0.05].map(|share| off_by([share; 8]));
        let expected = Expected::new(off_by([0.0; 8]), &noisy, 1).unwrap();
        let fault = |alone, served| {
            let mut own = unserved(off_by([alone; 8]), off_by([0.0; 8]));
            own.served.push(("batched".into(), off_by([served; 8])));
            expected.judge(&own, None).fault.is_some()
        };
        assert!(!fault(0.0, 0.1) && fault(0.1, 0.0) && fault(0.0, 0.2));
    }

    #[test]
    fn one_token_may_take_another_expert_and_may_not_be_garbage() {
        let one = |share| fault([0.0, 0.0, 0.0, share, 0.0, 0.0, 0.0, 0.0], 0.0);
        assert_eq!(one(0.3), None);
        assert!(one(1.0).is_some());
        assert_eq!(one(f32::NAN).unwrap(), "its logits are not finite");
    }
}
