//! Kernels that were timed against each other, in pairs of samples.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

use super::{APART, KvCache, Outcome, Scenario, Variant};

/// All of a run's paired comparisons.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pairings {
    #[serde(rename = "aim")]
    pub thresholds: Thresholds,
    pub lines: Vec<Pairing>,
    /// Whether the builds of an `ab` are the same bytes, in the same environment.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub identical: bool,
    /// The cases that both builds of an `ab` fail, each with the command that repeats it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub both_fail: Vec<(String, String)>,
    /// The command that gives more time to the lines of an `ab` that ran out of time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
}

impl Pairings {
    pub fn new(thresholds: Thresholds, lines: Vec<Pairing>) -> Self {
        Self {
            thresholds,
            lines,
            identical: false,
            both_fail: Vec::new(),
            next: None,
        }
    }

    /// The worst answer among the lines that were not skipped, or `None` if all were skipped.
    pub fn answer(&self) -> Option<Answer> {
        let compared = self.lines.iter().filter(|line| !line.is_skipped());
        compared.map(|line| line.answer(self.thresholds)).max()
    }
}

/// A part of a build that `ab` checks and times.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    Dense,
    Experts,
    Attention,
    State,
    Decode,
    Prompt,
}

impl Part {
    /// The name that `--only` takes.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Dense => "dense products",
            Self::Experts | Self::Attention => self.name(),
            Self::State => "the gated delta net",
            Self::Decode => "real decode",
            Self::Prompt => "pp512",
        }
    }

    pub fn is_product(self) -> bool {
        matches!(self, Self::Dense | Self::Experts)
    }
}

/// The limits that a comparison is judged by. Both are percentages of the base's time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thresholds {
    /// A line can be called `Same` only if its whole interval lies within this, either way.
    pub precision_pct: f64,
    /// The largest slowdown that is no regression.
    pub fail_slower_pct: f64,
}

/// One *line* of a comparison: a baseline kernel and a candidate kernel, timed on the same job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pairing {
    /// A shape such as `4096x4096`, several shapes separated by spaces, `token` or `decode`. In
    /// `ab`, the name of the [`Part`] comes first, except for dense products.
    pub subject: String,
    #[serde(rename = "type")]
    pub type_name: String,
    pub variant: Variant,
    pub batch: usize,
    /// `draft` and `kv` mean what they do in a row's conditions.
    #[serde(default = "super::decode::one")]
    pub draft: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kv: Option<KvCache>,
    pub threads: Option<usize>,
    /// The names of the baseline and of the candidate, among the run's kernels.
    pub base: String,
    pub new: String,
    pub bytes: u64,
    pub roof_gbps: f64,
    /// `None` if the line has no samples, or is excluded.
    pub change: Option<Change>,
    /// Why the two kernels could not be compared.
    #[serde(rename = "setback")]
    pub exclusion: Option<Exclusion>,
    /// For each start of the workers, its pairs of samples: the baseline's and the candidate's time.
    pub starts_us: Vec<Vec<[f64; 2]>>,
    /// For a line of `ab` that did not pass, the command that shows it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeat: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exclusion {
    /// Whether the cause lies with the new kernel, and not with the baseline.
    pub is_new: bool,
    /// `wrong`, `failed` or `skipped`.
    pub status: String,
    pub note: String,
}

impl Exclusion {
    pub fn new(is_new: bool, outcome: &Outcome) -> Self {
        Self {
            is_new,
            status: outcome.status().into(),
            note: outcome.note().into(),
        }
    }

    pub fn is_fault(&self) -> bool {
        self.status != "skipped"
    }

    pub fn blames_new(&self) -> bool {
        self.is_fault() && self.is_new && !self.lacks_memory()
    }

    /// Whether the cause is the machine's memory, and neither kernel.
    pub fn lacks_memory(&self) -> bool {
        let signs = [" are free", "out of memory", "no room", APART, "SIGKILL"];
        signs.iter().any(|sign| self.note.contains(sign))
    }
}

/// How a time changed, between two kernels or two runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub base_us: f64,
    pub new_us: f64,
    /// How much longer the new kernel takes, in percent, and the ends of that figure's interval.
    pub pct: f64,
    pub pct_low: f64,
    pub pct_high: f64,
    pub verdict: Verdict,
}

impl Change {
    /// Half the interval.
    pub fn margin_pct(&self) -> f64 {
        (self.pct_high - self.pct_low) / 2.0
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Slower,
    Faster,
    Unclear,
    Same,
}

/// What a comparison says of the new kernel, the best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    NoRegression,
    CannotTell,
    Regression,
}

impl Thresholds {
    /// The smallest change that can be called faster or slower.
    pub fn least_pct(self) -> f64 {
        self.precision_pct / 2.0
    }

    pub fn answer(self, change: &Change) -> Answer {
        let limit = self.fail_slower_pct;
        // The interval of an unchanged kernel cannot be held to so fine a limit, so `Same` passes.
        let is_same = change.verdict == Verdict::Same && limit <= self.least_pct();
        if change.verdict == Verdict::Slower && change.pct > limit {
            Answer::Regression
        } else if change.pct_high <= limit || is_same {
            Answer::NoRegression
        } else {
            Answer::CannotTell
        }
    }
}

impl Pairing {
    pub fn scenario(&self) -> Scenario {
        let Self {
            kv, batch, draft, ..
        } = *self;
        Scenario { kv, batch, draft }
    }

    pub fn part(&self) -> Part {
        let word = self.subject.split(' ').next();
        match Part::VARIANTS.iter().find(|part| Some(part.name()) == word) {
            Some(Part::Decode) if self.scenario().is_prompt() => Part::Prompt,
            part => part.copied().unwrap_or(Part::Dense),
        }
    }

    /// Whether the base does not take the job, so that there is nothing to compare. A job that only
    /// the new kernel refuses is not skipped: that may well be a regression.
    pub fn is_skipped(&self) -> bool {
        (self.exclusion.as_ref())
            .is_some_and(|own| !own.is_fault() && !own.is_new && !own.lacks_memory())
    }

    /// The new kernel's speed as a percentage of the roof.
    pub fn pct_roof(&self) -> Option<f64> {
        Some(self.bytes as f64 / self.change?.new_us / self.roof_gbps / 10.0)
    }

    pub fn answer(&self, thresholds: Thresholds) -> Answer {
        match (&self.exclusion, &self.change) {
            (Some(own), _) if own.blames_new() => Answer::Regression,
            (None, Some(change)) => thresholds.answer(change),
            _ => Answer::CannotTell,
        }
    }
}
