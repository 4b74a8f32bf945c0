//! The flags of every paired comparison, and the parsers that several flags share.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use strum::VariantArray;

use crate::run::Effort;

#[derive(clap::Args)]
#[command(next_help_heading = "Comparing two builds, or variants of a --cu kernel")]
pub struct EffortArgs {
    /// Call two times the same once they are known to differ by less than this [default: 1 on a GPU, 4 on a CPU]
    #[arg(long, value_name = "PCT", value_parser = positive)]
    precision: Option<f64>,
    /// Stop sampling after this long [default: 17.5 s with CUDA and 38 s elsewhere, plus 0.5 s or 3 s for each further comparison]
    #[arg(long, value_name = "SECONDS", value_parser = positive)]
    time: Option<f64>,
}

impl EffortArgs {
    pub(super) fn effort(&self) -> Effort {
        Effort {
            precision_pct: self.precision,
            time: self.time.map(Duration::from_secs_f64),
            fail_slower_pct: 0.0,
        }
    }
}

/// Reads any variant of one of the record's enums, by the name under which it is stored.
pub(super) fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantArray + Into<&'static str> + Copy + Send + Sync,
{
    let names = T::VARIANTS.iter().map(|&own| own.into());
    PossibleValuesParser::new(names).map(|name| {
        let is_meant = |own: &&T| name.eq_ignore_ascii_case((**own).into());
        *T::VARIANTS.iter().find(is_meant).expect("it is listed")
    })
}

pub(super) fn percentage(text: &str) -> Result<f64> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    let number = number.filter(|number| (0.0..1e9).contains(number));
    number.context("expected a percentage of 0 or more, such as 2.5")
}

pub(super) fn positive(text: &str) -> Result<f64> {
    let number = percentage(text).ok().filter(|&number| number > 0.0);
    number.context("expected a number above 0")
}
