//! Applies the rules of `llama::architectures` to one file, to find the tensors that a token multiplies.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use glob::Pattern;

use super::gguf::{Metadata, TensorInfo};
use super::role;
use crate::llama::architectures::{
    ANY, CONFIRMED, DRAFTS_MAY_BE_ABSENT, EXPERTS_USED, LOOPS, Layers, Looping, NOT_MODELS, RULES,
    Steps, Usage, lists,
};

/// llama.cpp's own limit on the layers that a token runs.
const MAX_PASSES: u64 = 512;

/// What a model's decode graph does with its tensors.
pub struct Architecture<'a> {
    rules: Vec<Rule<'a>>,
    /// The range of layers for each pass. A pass is one run through a range of layers: most models
    /// have a single pass, and looped models have several.
    passes: Vec<Range<u64>>,
    has_head: bool,
    /// Why the rules are only a guess for this file, if they are.
    pub guess: Option<String>,
}

/// A rule of the `RULES` table, with its metadata keys looked up in the file.
struct Rule<'a> {
    globs: Vec<Pattern>,
    applies: LayerTest<'a>,
    usage: Usage,
    /// The number that `usage` depends on, if any: a single value, or a value for each layer.
    counts: Vec<u64>,
}

type LayerTest<'a> = Box<dyn Fn(Option<u64>) -> bool + 'a>;

/// How a token uses one tensor.
pub struct Multiplication<'a> {
    pub layer: Option<u32>,
    pub role: &'a str,
    /// The rows of one matrix.
    pub rows: usize,
    pub stored: usize,
    /// How many of the `stored` matrices a token reads, if the file says.
    pub used: Option<usize>,
    /// Whether the matrices are picked by index, as `MUL_MAT_ID` does.
    pub routed: bool,
    /// The pass of each multiplication of the tensor. Empty if a token does not multiply it.
    pub passes: Vec<usize>,
}

/// The metadata keys that start with the architecture's name.
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: String,
}

impl<'a> Architecture<'a> {
    /// Looks up the rules for a file, whose tensors have `names`. Refuses a file that is no language model.
    pub fn read(metadata: &Metadata, names: &'a HashSet<&'a str>) -> Result<Self> {
        let architecture = metadata.text("general.architecture")?.unwrap_or_default();
        let kind = metadata.text("general.type")?.unwrap_or_default();
        let is = |(kinds, _): &&(&str, _)| lists(kinds, &kind) || lists(kinds, &architecture);
        if let Some((_, what)) = NOT_MODELS.iter().find(is) {
            bail!("it is {what}, not a language model");
        }
        let keys = Keys {
            metadata,
            architecture,
        };
        let is_draft = keys.layer_test(Layers::Drafts, names)?;
        let first = names.iter().filter_map(|name| role::parse(name).0).min();
        ensure!(
            !is_draft(first.map(u64::from)),
            "it holds only the layers that draft tokens (MTP), not the model that they draft for"
        );

        let passes = keys.passes()?;
        let mut rules = Vec::new();
        for &(architectures, globs, layers, usage) in RULES {
            if architectures == ANY || lists(architectures, &keys.architecture) {
                let glob = |glob| Pattern::new(glob).expect("the table's globs are valid");
                rules.push(Rule {
                    globs: globs.split(' ').map(glob).collect(),
                    applies: keys.layer_test(layers, names)?,
                    usage,
                    counts: match usage {
                        Usage::Grouped(key) | Usage::Experts(key) => keys.counts(key)?,
                        Usage::ExpertsOrAll | Usage::NumberedExpert => keys.counts(EXPERTS_USED)?,
                        Usage::At(steps, _) => vec![keys.steps(steps, passes.len())? as u64],
                        _ => Vec::new(),
                    },
                });
            }
        }
        Ok(Self {
            rules,
            passes,
            guess: guess(&keys.architecture),
            has_head: names.contains("output.weight"),
        })
    }

    pub fn multiplication<'t>(&self, info: &'t TensorInfo) -> Multiplication<'t> {
        let (layer, mut role) = role::parse(&info.name);
        let matches = |glob: &Pattern| glob.matches(role) || glob.matches(&info.name);
        let decides =
            |rule: &&Rule| rule.globs.iter().any(matches) && (rule.applies)(layer.map(u64::from));
        let rule = self.rules.iter().find(decides);
        let usage = rule.map_or(Usage::Once, |rule| rule.usage);
        let count = rule.and_then(|rule| rule.count(layer));

        let dim = |index| info.dims.get(index).map_or(1, |&dim| dim as usize);
        let (mut rows, mut stored) = (dim(1), dim(2) * dim(3));
        if let (Usage::Grouped(_), Some(groups), 1) = (usage, count, stored)
            && rows.is_multiple_of(groups)
        {
            (rows, stored) = (rows / groups, groups);
        }
        let picked = match usage {
            _ if stored == 1 => None,
            Usage::Experts(_) => Some(count.filter(|&used| used <= stored)),
            Usage::ExpertsOrAll => Some(count.map(|used| used.min(stored))),
            Usage::OneOfMany => Some(Some(1)),
            _ => None,
        };
        let mut used = picked.unwrap_or(Some(stored));

        let times = match usage {
            Usage::Never => 0,
            Usage::TiedHead if self.has_head => 0,
            Usage::TiedHead => {
                role = role::HEAD;
                1
            }
            Usage::NumberedExpert => {
                let number = role.rsplit('.').next().and_then(|end| end.parse().ok());
                used = used.filter(|_| count.is_some());
                usize::from(count.is_none_or(|used| number.is_some_and(|n: usize| n < used)))
            }
            // A matrix of one row is often stored as a vector.
            _ if info.dims.len() < 2 && !role::is_projection(role) => 0,
            Usage::Twice => 2,
            _ => 1,
        };
        Multiplication {
            layer,
            role,
            rows,
            stored,
            used,
            routed: picked.is_some(),
            passes: self.passes(layer, usage, count).repeat(times),
        }
    }

    /// For each time that a token uses a tensor of `layer`, the index of the pass in which it does.
    fn passes(&self, layer: Option<u32>, usage: Usage, count: Option<usize>) -> Vec<usize> {
        let all = self.passes.len();
        let runs = |&pass: &usize| match layer {
            Some(layer) => self.passes[pass].contains(&layer.into()),
            None => pass == 0,
        };
        let passes = (0..all).filter(runs);
        match usage {
            Usage::InLaterPasses => passes.skip(1).collect(),
            Usage::SplitAmongPasses => passes.take(1).collect(),
            Usage::At(_, less) => {
                let steps = count.unwrap_or(0);
                let kept = 0..steps.saturating_sub(less);
                kept.map(|step| step * all / steps).collect()
            }
            _ => passes.collect(),
        }
    }
}

impl Rule<'_> {
    fn count(&self, layer: Option<u32>) -> Option<usize> {
        let count = match self.counts.as_slice() {
            [count] => count,
            by_layer => by_layer.get(layer? as usize)?,
        };
        Some(*count as usize).filter(|&count| count > 0)
    }
}

impl Keys<'_> {
    fn counts(&self, key: &str) -> Result<Vec<u64>> {
        self.metadata
            .counts(&format!("{}.{key}", self.architecture))
    }

    fn count(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.counts(key)?.first().copied())
    }

    fn layer_test<'a>(&self, layers: Layers, names: &'a HashSet<&str>) -> Result<LayerTest<'a>> {
        fn test<'a>(holds: impl Fn(u64) -> bool + 'a) -> LayerTest<'a> {
            Box::new(move |layer| layer.is_some_and(&holds))
        }
        Ok(match layers {
            Layers::All => Box::new(|_| true),
            Layers::First => test(|layer| layer == 0),
            Layers::From(first) => test(move |layer| layer >= first),
            Layers::Last(key) => match (self.count("block_count")?, self.count(key)?) {
                (Some(all), Some(last @ 1..)) if last < all => {
                    test(move |layer| layer >= all - last)
                }
                _ => test(|_| false),
            },
            Layers::Drafts => {
                let is_last = self.layer_test(Layers::Last("nextn_predict_layers"), names)?;
                let drafts = |name: &&str| role::parse(name).1 == "nextn.eh_proj";
                match lists(DRAFTS_MAY_BE_ABSENT, &self.architecture) && !names.iter().any(drafts) {
                    true => test(|_| false),
                    false => is_last,
                }
            }
            Layers::ZeroIn(key) => {
                let values = self.counts(key)?;
                test(move |layer| values.get(layer as usize) == Some(&0))
            }
            Layers::With(role) => {
                test(move |layer| names.contains(&*format!("blk.{layer}.{role}.weight")))
            }
            Layers::GlmSharedIndexer => {
                // llama.cpp tells GLM-5.2 from earlier versions by its context length.
                let unlisted = self.counts("attention.indexer.types")?.is_empty()
                    && self.count("context_length")? >= Some(1 << 20);
                test(move |layer| unlisted && layer > 2 && layer % 4 != 2)
            }
        })
    }

    /// Counts how often a token reaches the points that `steps` names, including the end of each
    /// pass. `block_count` is taken to cover the layers of all `passes`.
    fn steps(&self, steps: Steps, passes: usize) -> Result<usize> {
        let layers = self.bounded("block_count")? as usize;
        let heads = self.counts("attention.head_count_kv")?;
        let attends = |&layer: &usize| heads.get(layer).or(heads.first()) != Some(&0);
        let mut attention = (0..layers).filter(attends);
        let in_layers = match steps {
            Steps::PassEnds => 0,
            Steps::EveryLayer => layers,
            Steps::AttentionLayers => attention.count(),
            Steps::AfterAttention => attention.next().map_or(0, |first| layers - first - 1),
        };
        Ok(in_layers + passes)
    }

    /// Reads a number of layers or passes from `key`, and checks its range. An absent key counts as 1.
    fn bounded(&self, key: &str) -> Result<u64> {
        let count = self.count(key)?.unwrap_or(1);
        ensure!(
            (1..=MAX_PASSES).contains(&count),
            "{}.{key} is {count}, and must be from 1 to {MAX_PASSES}",
            self.architecture
        );
        Ok(count)
    }

    fn passes(&self) -> Result<Vec<Range<u64>>> {
        let repeated = |layers: &[Range<u64>], key| {
            let times = 0..self.bounded(key)?;
            anyhow::Ok(Vec::from_iter(times.flat_map(|_| layers.to_vec())))
        };
        let from = |first| vec![first..u64::MAX; 1];
        let between = |first, end| vec![first..end; 1];
        let looping = LOOPS.iter().find(|(name, _)| *name == self.architecture);
        let passes = match looping.map(|&(_, looping)| looping) {
            None => from(0),
            Some(Looping::Whole(loops)) => repeated(&from(0), loops)?,
            Some(Looping::Core { start, end, times }) => {
                let (start, end) = (self.bounded(start)?, self.bounded(end)?);
                let core = repeated(&between(start, end), times)?;
                [between(0, start), core, from(end)].concat()
            }
            Some(Looping::TwoStacks {
                layers,
                inner,
                outer,
            }) => {
                let layers = self.bounded(layers)?;
                let cycle = [repeated(&between(0, layers), inner)?, from(layers)].concat();
                repeated(&cycle, outer)?
            }
        };
        ensure!(
            passes.len() as u64 <= MAX_PASSES,
            "its layers loop more than {MAX_PASSES} times"
        );
        Ok(passes)
    }
}

fn guess(architecture: &str) -> Option<String> {
    let cause = match architecture {
        "" => "the file names no architecture".into(),
        _ if lists(CONFIRMED, architecture) => return None,
        _ => {
            format!("qgemv has not been held against llama.cpp on the architecture {architecture}")
        }
    };
    Some(format!(
        "the list of tensors that a token multiplies is a guess, since {cause}"
    ))
}
