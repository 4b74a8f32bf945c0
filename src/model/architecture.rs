//! Applies the [rules](super::rules) to one file's metadata and tensors.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use glob::Pattern;

use super::gguf::{Metadata, TensorInfo};
use super::role;
use super::rules::{ANY, LOOPS, Layers, Looping, NOT_MODELS, RULES, Usage};

/// llama.cpp's own limit on the layers that a token runs.
const MAX_PASSES: u64 = 512;

/// What a model's decode graph does with its tensors.
pub struct Architecture<'a> {
    rules: Vec<Rule<'a>>,
    /// One count, one for each layer, or none.
    experts_used: Vec<u64>,
    /// The first stack's number of layers, and for each pass whether it runs that stack or the rest.
    stacks: (u64, Vec<bool>),
    has_head: bool,
}

/// A rule of the table, with its keys looked up.
struct Rule<'a> {
    globs: Vec<Pattern>,
    applies: LayerTest<'a>,
    usage: Usage,
    groups: usize,
}

type LayerTest<'a> = Box<dyn Fn(Option<u64>) -> bool + 'a>;

/// How a token uses one tensor.
pub struct Multiplication<'a> {
    pub layer: Option<u32>,
    pub role: &'a str,
    /// The rows of one matrix.
    pub rows: usize,
    pub stored: usize,
    /// How many of the matrices it reads, if the file says.
    pub used: Option<usize>,
    /// Whether they are picked by their numbers, as `MUL_MAT_ID` does.
    pub routed: bool,
    /// The passes through the layers in which it is multiplied.
    pub passes: Vec<usize>,
}

/// The metadata keys that start with the architecture's name.
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: String,
}

impl<'a> Architecture<'a> {
    /// Refuses a file that holds no language model. `names` are those of all its tensors.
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
        let is_draft = keys.layer_test(Layers::Last("nextn_predict_layers"), names)?;
        let first = names.iter().filter_map(|name| role::parse(name).0).min();
        ensure!(
            !is_draft(first.map(u64::from)),
            "it holds only the layers that draft tokens (MTP), not the model that they draft for"
        );

        let mut rules = Vec::new();
        for &(architectures, globs, layers, usage) in RULES {
            if architectures == ANY || lists(architectures, &keys.architecture) {
                let glob = |glob| Pattern::new(glob).expect("the table's globs are valid");
                rules.push(Rule {
                    globs: globs.split(' ').map(glob).collect(),
                    applies: keys.layer_test(layers, names)?,
                    usage,
                    groups: match usage {
                        Usage::Grouped(key) => keys.count(key)?.unwrap_or(1) as usize,
                        _ => 1,
                    },
                });
            }
        }
        Ok(Self {
            rules,
            experts_used: keys.counts("expert_used_count")?,
            stacks: keys.stacks()?,
            has_head: names.contains("output.weight"),
        })
    }

    pub fn multiplication<'t>(&self, info: &'t TensorInfo) -> Multiplication<'t> {
        let (layer, mut role) = role::parse(&info.name);
        let matches = |glob: &Pattern| glob.matches(role) || glob.matches(&info.name);
        let decides =
            |rule: &&Rule| rule.globs.iter().any(matches) && (rule.applies)(layer.map(u64::from));
        let rule = self.rules.iter().find(decides);
        let (usage, groups) = rule.map_or((Usage::Once, 1), |rule| (rule.usage, rule.groups));

        let dim = |index| info.dims.get(index).map_or(1, |&dim| dim as usize);
        let (mut rows, mut stored) = (dim(1), dim(2) * dim(3));
        if stored == 1 && rows.is_multiple_of(groups) {
            (rows, stored) = (rows / groups, groups);
        }
        let experts = self.experts_used(layer);
        let picked = match usage {
            _ if stored == 1 => None,
            Usage::Experts => Some(experts.filter(|&used| used <= stored)),
            Usage::ExpertsOrAll => Some(experts.map(|used| used.min(stored))),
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
                used = used.filter(|_| experts.is_some());
                usize::from(experts.is_none_or(|used| number.is_some_and(|n: usize| n < used)))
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
            passes: self.passes(layer).repeat(times),
        }
    }

    fn experts_used(&self, layer: Option<u32>) -> Option<usize> {
        let count = match self.experts_used.as_slice() {
            [count] => count,
            by_layer => by_layer.get(layer? as usize)?,
        };
        Some(*count as usize).filter(|&count| count > 0)
    }

    fn passes(&self, layer: Option<u32>) -> Vec<usize> {
        let Some(layer) = layer else { return vec![0] };
        let (first_layers, runs_first) = &self.stacks;
        let is_first = u64::from(layer) < *first_layers;
        let passes = 0..runs_first.len();
        passes
            .filter(|&pass| runs_first[pass] == is_first)
            .collect()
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

    fn stacks(&self) -> Result<(u64, Vec<bool>)> {
        let repeats = |key| {
            let count = self.count(key)?.unwrap_or(1);
            ensure!(
                (1..=MAX_PASSES).contains(&count),
                "{}.{key} is {count}, and must be from 1 to {MAX_PASSES}",
                self.architecture
            );
            Ok(count as usize)
        };
        let looping = LOOPS.iter().find(|(name, _)| *name == self.architecture);
        let (layers, passes) = match looping.map(|&(_, looping)| looping) {
            None => (u64::MAX, vec![true]),
            Some(Looping::Whole(loops)) => (u64::MAX, vec![true; repeats(loops)?]),
            Some(Looping::TwoStacks {
                layers,
                inner,
                outer,
            }) => {
                let cycle = [vec![true; repeats(inner)?], vec![false]].concat();
                (repeats(layers)? as u64, cycle.repeat(repeats(outer)?))
            }
        };
        ensure!(
            passes.len() as u64 <= MAX_PASSES,
            "its layers loop more than {MAX_PASSES} times"
        );
        Ok((layers, passes))
    }
}

fn lists(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}
