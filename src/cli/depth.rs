//! `--depth`, `--cache-type` and `--draft`.

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use itertools::{Itertools, iproduct};

use super::effort::one_of;
use crate::record::{CacheType, KvCache};
use crate::run::Batches;

#[derive(clap::Args)]
pub struct DepthArgs {
    /// The number of tokens that are already in the KV cache, such as 4096 or 0,4096,32768
    #[arg(long, value_name = "N", value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=1 << 24))]
    depth: Vec<usize>,
    /// The types of the cache's keys and values [default: f16]
    #[arg(long, value_name = "T", value_delimiter = ',', value_parser = one_of::<CacheType>(), ignore_case = true)]
    cache_type: Vec<CacheType>,
}

#[derive(clap::Args)]
pub struct StepArgs {
    #[command(flatten)]
    pub depth: DepthArgs,
    /// Time steps with this many tokens of each sequence, as speculative decoding makes them, such as 2,4,8
    #[arg(long, value_name = "LIST", default_value = "1")]
    pub draft: Batches,
}

impl DepthArgs {
    /// Each cache type at each depth, sorted. `depths` and `types` are the defaults for absent flags.
    pub fn caches(&self, depths: &[usize], types: &[CacheType]) -> Vec<KvCache> {
        let depths = given_or(&self.depth, depths);
        let types = given_or(&self.cache_type, types);
        let caches = iproduct!(types, depths);
        let caches = caches.map(|(&cache_type, &depth)| KvCache { cache_type, depth });
        caches.sorted().dedup().collect()
    }

    /// The caches for real decode, which by default starts from an empty f16 cache.
    pub fn of_decode(&self) -> Vec<KvCache> {
        self.caches(&[0], &[CacheType::F16])
    }

    /// The caches for a command that reads no cache unless it is given `--depth`.
    pub fn given(&self) -> Result<Vec<KvCache>> {
        ensure!(
            self.cache_type.is_empty() || !self.depth.is_empty(),
            "--cache-type needs a --depth"
        );
        Ok(self.caches(&[], &[CacheType::F16]))
    }
}

fn given_or<'a, T>(given: &'a [T], default: &'a [T]) -> &'a [T] {
    if given.is_empty() { default } else { given }
}
