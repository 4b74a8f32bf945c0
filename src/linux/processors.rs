//! The processors that this process may use.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::{text, value};

/// Taken for the last cache where the system hides it.
const UNKNOWN_CACHE_BYTES: usize = 64 << 20;

/// One logical processor. Cores and caches go by their lists of processors.
#[derive(Clone, Debug)]
struct Processor {
    id: usize,
    package: usize,
    /// One of Intel's efficiency cores, which hold the others up at every barrier.
    is_slow: bool,
    core: String,
    cache: String,
    cache_bytes: usize,
}

impl Processor {
    fn read(id: usize) -> Self {
        let field = |name: &str| text(format!("/sys/devices/system/cpu/cpu{id}/{name}"));
        let cache = |name: &str| {
            let mut outermost_first = (0..4).rev();
            outermost_first.find_map(|index| field(&format!("cache/index{index}/{name}")))
        };
        let package = field("topology/physical_package_id").and_then(|id| id.parse().ok());
        let kib = cache("size").and_then(|size| size.strip_suffix('K')?.parse::<usize>().ok());
        Self {
            id,
            package: package.unwrap_or(0),
            is_slow: text("/sys/devices/cpu_atom/cpus").is_some_and(|list| is_listed(id, &list)),
            core: field("topology/thread_siblings_list").unwrap_or(id.to_string()),
            cache: cache("shared_cpu_list").unwrap_or_default(),
            cache_bytes: kib.map_or(UNKNOWN_CACHE_BYTES, |kib| kib << 10),
        }
    }
}

/// Whether a list such as `0-3,8` has this processor.
fn is_listed(id: usize, list: &str) -> bool {
    list.split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let ends = first.parse().ok().zip(last.parse().ok());
        ends.is_some_and(|(first, last)| (first..=last).contains(&id))
    })
}

/// The processors on which a thread may run.
pub struct Affinity(CpuSet);

impl Affinity {
    /// Of the calling thread.
    pub fn current() -> Result<Self> {
        sched_getaffinity(None)
            .map(Self)
            .context("cannot read the CPU affinity")
    }

    pub fn of(processors: &[usize]) -> Self {
        let mut mask = CpuSet::new();
        processors.iter().for_each(|&id| mask.set(id));
        Self(mask)
    }

    /// Gives it to the calling thread. Where a sandbox forbids that, the thread runs as before.
    pub fn apply(&self) {
        _ = sched_setaffinity(None, &self.0);
    }
}

/// The processors in the calling thread's affinity mask.
pub struct Processors(Vec<Processor>);

impl Processors {
    pub fn allowed() -> Result<Self> {
        let mask = Affinity::current()?.0;
        let ids = (0..CpuSet::MAX_CPU).filter(|&id| mask.is_set(id));
        Ok(Self(ids.map(Processor::read).collect()))
    }

    /// Physical cores as llama.cpp counts them: SMT siblings once, and efficiency cores only if
    /// there are no others.
    pub fn cores(&self) -> usize {
        let only_slow = self.0.iter().all(|cpu| cpu.is_slow);
        let cores = self.0.iter().filter(|cpu| cpu.is_slow == only_slow);
        cores.unique_by(|cpu| &cpu.core).count()
    }

    /// The sum of their last-level caches.
    pub fn cache_bytes(&self) -> usize {
        let caches = self.0.iter().unique_by(|cpu| &cpu.cache);
        caches.map(|cpu| cpu.cache_bytes).sum()
    }

    /// The order in which threads take them: every core before any SMT sibling, fast cores before
    /// slow ones, one package before the next, and within a package its caches in turn, as each
    /// has its own path to memory.
    pub fn pin_order(&self) -> Vec<usize> {
        let mut taken = BTreeMap::new();
        let mut rank = |group| *taken.entry(group).and_modify(|n| *n += 1).or_insert(0usize);
        let mut ranked = Vec::new();
        for cpu in &self.0 {
            let sibling = rank((None, &cpu.core));
            let turn = rank((Some(sibling), &cpu.cache));
            ranked.push((sibling, cpu.is_slow, cpu.package, turn, cpu.id));
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., id)| id).collect()
    }
}

/// Processors that can run at once, under both the affinity mask and the cgroup's quota.
pub fn parallelism() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn processor_name() -> String {
    let cpuinfo = text("/proc/cpuinfo").unwrap_or_default();
    let name = value(&cpuinfo, "model name").filter(|&name| name != "unknown");
    name.map_or(format!("{} CPU", std::env::consts::ARCH), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_cores_before_siblings_and_caches_in_turn() {
        let processor = |id: usize| Processor {
            id,
            package: 0,
            is_slow: false,
            core: (id / 2).to_string(),
            cache: (id / 4).to_string(),
            cache_bytes: 32 << 20,
        };
        let processors = Processors((0..8).map(processor).collect());
        assert_eq!(processors.pin_order(), [0, 4, 2, 6, 1, 5, 3, 7]);
        assert_eq!(processors.cores(), 4);
        assert_eq!(processors.cache_bytes(), 64 << 20);

        let hybrid = |id| Processor {
            is_slow: is_listed(id, "0-2,3"),
            ..processor(id)
        };
        let processors = Processors((0..8).map(hybrid).collect());
        assert_eq!(processors.pin_order()[..4], [4, 6, 0, 2]);
        assert_eq!(processors.cores(), 2);
        assert_eq!(Processors((0..4).map(hybrid).collect()).cores(), 2);
    }
}
