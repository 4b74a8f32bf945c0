//! Choosing tensors, kernels and batches.

use itertools::Itertools;
use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;

use super::Plan;
use crate::model::{HEAD, MixerLayer, Model, Tensor};
use crate::step::Kind;
use crate::support::nearest;

/// Glob patterns, of which a name must match one. With none, every name passes.
#[derive(Clone, Default)]
pub struct Filter(Vec<Pattern>);

impl Filter {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let parse =
            |text: &String| Pattern::new(text).with_context(|| format!("bad glob {text:?}"));
        patterns.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    pub fn patterns(&self) -> Vec<String> {
        self.0.iter().map(Pattern::to_string).collect()
    }

    pub fn passes(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| matches(pattern, name))
    }

    /// Fails on a pattern that matches none of `names`, since that is most likely a typo.
    pub fn require_matches(&self, what: &str, names: &[&str]) -> Result<()> {
        for pattern in &self.0 {
            if !names.iter().any(|name| matches(pattern, name)) {
                let hint = nearest(pattern.as_str(), names.iter().copied());
                bail!("no {what} matches {:?}{hint}", pattern.as_str());
            }
        }
        Ok(())
    }
}

/// Matches a glob or the exact name. The names in a sweep contain brackets, which a glob would misread.
fn matches(pattern: &Pattern, name: &str) -> bool {
    pattern.as_str() == name || pattern.matches(name)
}

/// Reads a list such as `0-3,31`.
fn ranges(list: &str, expected: &str) -> Result<Vec<RangeInclusive<u32>>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let number = |text: &str| text.trim().parse::<u32>().ok();
        let ends = number(first).zip(number(last));
        let (first, last) = ends.with_context(|| format!("expected {expected}"))?;
        ensure!(first <= last, "the range {part} runs backwards");
        Ok(first..=last)
    };
    list.split(',').map(range).collect()
}

/// Numbers of tokens to multiply at once, in rising order.
#[derive(Clone, Debug)]
pub struct Batches(BTreeSet<usize>);

impl Batches {
    /// Well past the batch at which llama.cpp turns to its matrix kernels.
    const LARGEST: u32 = 32;

    pub const NONE: Self = Self(BTreeSet::new());

    pub fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        self.0.iter().copied()
    }

    pub fn with_one(mut self) -> Self {
        self.0.insert(1);
        self
    }

    pub fn smallest(&self) -> Self {
        Self(self.iter().take(1).collect())
    }
}

impl Default for Batches {
    fn default() -> Self {
        Self([1].into())
    }
}

impl FromStr for Batches {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let ranges = ranges(list, "batches such as 1,2,4,8 or 1-8")?;
        ensure!(
            (ranges.iter()).all(|range| *range.start() > 0 && *range.end() <= Self::LARGEST),
            "a batch is from 1 to {}",
            Self::LARGEST
        );
        Ok(Self(
            ranges.into_iter().flatten().map(|n| n as usize).collect(),
        ))
    }
}

/// Layer numbers, written `0-3,31`.
#[derive(Clone, Debug)]
pub struct Layers(Vec<RangeInclusive<u32>>);

impl FromStr for Layers {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        ranges(list, "layer numbers such as 0-3,31").map(Self)
    }
}

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |range: &RangeInclusive<u32>| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        f.write_str(&self.0.iter().map(part).join(","))
    }
}

/// The GEMV weights that the plan asks for, in decode order. A pattern may match a tensor's name
/// or its role.
pub(super) fn tensors<'a>(model: &'a Model, plan: &Plan) -> Result<Vec<&'a Tensor>> {
    let mut tensors = model.gemvs();
    let name = &model.name;
    ensure!(
        !tensors.is_empty(),
        "{name} has no weights that decoding multiplies"
    );

    let names = tensors.iter().flat_map(|tensor| names_of(tensor));
    let names = names.chain(offered(model, plan).flat_map(|own| [&own.name, own.kind.role()]));
    plan.tensors
        .require_matches("tensor", &names.collect::<Vec<_>>())?;
    if let Some(Layers(ranges)) = &plan.layers {
        let within = |range: &RangeInclusive<u32>, tensor: &Tensor| {
            tensor.layer.is_some_and(|layer| range.contains(&layer))
        };
        let last = tensors.iter().filter_map(|tensor| tensor.layer).max();
        let last = last.with_context(|| format!("{name} has no numbered layers"))?;
        for range in ranges {
            let found = tensors.iter().any(|tensor| within(range, tensor));
            ensure!(
                found,
                "{name} has no layer {}; its last is {last}",
                range.start()
            );
        }
        tensors.retain(|tensor| ranges.iter().any(|range| within(range, tensor)));
    }
    tensors.retain(|tensor| names_of(tensor).any(|name| plan.tensors.passes(name)));
    ensure!(
        !tensors.is_empty() || plan.each_tensor || mixers(model, plan).is_empty(),
        "a token needs products; `qgemv model` times attention and states by themselves"
    );
    ensure!(
        !tensors.is_empty() || plan.each_tensor && !mixers(model, plan).is_empty(),
        "no tensor is in both --tensor and --layers"
    );
    Ok(tensors)
}

/// The mixers that a plan may choose among, which are none without a depth. Runs of vector operations
/// read next to nothing, so they have no place among the shares of the roof unless they are named.
fn offered<'a>(model: &'a Model, plan: &Plan) -> impl Iterator<Item = &'a MixerLayer> {
    let role = Kind::Vectors.role();
    let is_named = plan.each_tensor
        && plan
            .tensors
            .patterns()
            .iter()
            .any(|own| own.ends_with(role));
    let runs = model.vector_runs.iter().filter(move |_| is_named);
    model
        .mixers
        .iter()
        .chain(runs)
        .filter(|_| !plan.caches.is_empty())
}

/// The mixers that the plan asks for.
pub(super) fn mixers<'a>(model: &'a Model, plan: &Plan) -> Vec<&'a MixerLayer> {
    let is_chosen = |own: &&MixerLayer| {
        let within =
            |Layers(ranges): &Layers| ranges.iter().any(|range| range.contains(&own.layer));
        plan.layers.as_ref().is_none_or(within)
            && (plan.tensors.passes(&own.name) || plan.tensors.passes(own.kind.role()))
    };
    offered(model, plan).filter(is_chosen).collect()
}

/// The names that select a tensor. A tied head is stored as the embedding, but is `output.weight` too.
fn names_of(tensor: &Tensor) -> impl Iterator<Item = &str> {
    let usual = (tensor.role == HEAD).then_some("output.weight");
    [&*tensor.name, &tensor.role].into_iter().chain(usual)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layer_lists_are_read_or_refused_with_a_reason() {
        let read = |text: &str| text.parse::<Layers>().map_err(|error| error.to_string());
        assert_eq!(read("0-3, 31").unwrap().to_string(), "0-3,31");
        assert!(read("3-0").unwrap_err().contains("backwards"));
        assert!(read("1,,2").unwrap_err().contains("such as 0-3,31"));
    }

    #[test]
    fn batches_are_sorted_and_bounded() {
        let read = |text: &str| text.parse::<Batches>().map_err(|error| error.to_string());
        assert!(read("8,1-3,2").unwrap().iter().eq([1, 2, 3, 8]));
        for list in ["0", "33", "1-4000000000"] {
            assert_eq!(read(list).unwrap_err(), "a batch is from 1 to 32");
        }
    }
}
