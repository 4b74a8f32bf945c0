//! The processors that this process may use.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;
#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sysinfo::{CpuRefreshKind, System};

use super::text;

/// The size assumed for a last-level cache that the system does not report.
const HIDDEN_CACHE_BYTES: usize = 64 << 20;

/// A core with less than this share of the fastest core's capacity is an efficiency core. Cores of
/// one design differ by a few percent, because their clocks do.
const FAST_PERCENT: usize = 85;

/// One logical processor. Its core and its cache are identified by the lists of processors sharing them.
#[derive(Clone, Debug)]
struct Processor {
    id: usize,
    package: usize,
    /// The relative speed, on the scale of Linux's scheduler, where 1024 is the fastest.
    capacity: usize,
    core: String,
    cache: String,
    /// `None` if the last cache is hidden.
    cache_bytes: Option<usize>,
}

impl Processor {
    /// Describes processor `id`. `file` returns the text of a file under `/sys/devices`.
    fn read(id: usize, file: impl Fn(&str) -> Option<String>) -> Self {
        let field = |name: &str| file(&format!("system/cpu/cpu{id}/{name}"));
        let number = |text: Option<String>| text?.trim_end_matches('K').parse::<usize>().ok();
        let mut caches = (0..8).rev().map(|index| format!("cache/index{index}"));
        let last = caches.find(|cache| field(&format!("{cache}/level")).is_some());
        let cache = |name: &str| field(&format!("{}/{name}", last.as_ref()?));
        // Many Arm systems list only their cores' caches, and have a large unlisted cache behind those.
        let is_last = number(cache("level")) >= Some(3);
        let is_atom = file("cpu_atom/cpus").is_some_and(|list| is_listed(id, &list));
        let capacity = number(field("cpu_capacity")).unwrap_or(1024);
        Self {
            id,
            package: number(field("topology/physical_package_id")).unwrap_or(0),
            capacity: if is_atom { 0 } else { capacity },
            core: field("topology/thread_siblings_list").unwrap_or(id.to_string()),
            cache: cache("shared_cpu_list").unwrap_or_default(),
            cache_bytes: (number(cache("size")).filter(|_| is_last)).map(|kib| kib << 10),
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

/// The processors on which a thread may run. Without Linux's extras that is always all of them.
pub struct Affinity(Vec<usize>);

impl Affinity {
    /// The affinity of the calling thread.
    pub fn current() -> Result<Self> {
        #[cfg(target_os = "linux")]
        if super::has_extras() {
            let mask = sched_getaffinity(None)
                .map_err(|error| anyhow::anyhow!("cannot read the CPU affinity: {error}"))?;
            let ids = (0..CpuSet::MAX_CPU).filter(|&id| mask.is_set(id));
            return Ok(Self(ids.collect()));
        }
        Ok(Self((0..parallelism()).collect()))
    }

    pub fn of(processors: &[usize]) -> Self {
        Self(processors.to_vec())
    }

    /// Sets the calling thread's affinity. If a sandbox forbids that, the thread runs as before.
    pub fn apply(&self) {
        #[cfg(target_os = "linux")]
        if super::has_extras() {
            let mut mask = CpuSet::new();
            self.0.iter().for_each(|&id| mask.set(id));
            _ = sched_setaffinity(None, &mask);
        }
    }
}

/// The processors in the calling thread's affinity mask.
pub struct Processors(Vec<Processor>);

impl Processors {
    pub fn allowed() -> Result<Self> {
        let read = |id| Processor::read(id, |name| text(format!("/sys/devices/{name}")));
        Ok(Self(Affinity::current()?.0.into_iter().map(read).collect()))
    }

    /// Whether `cpu` is an efficiency core, which would hold up the other threads at every barrier.
    fn is_slow(&self, cpu: &Processor) -> bool {
        (self.0.iter()).any(|other| 100 * cpu.capacity < FAST_PERCENT * other.capacity)
    }

    /// Physical cores: SMT siblings count once, and efficiency cores only if there are no others.
    pub fn cores(&self) -> usize {
        #[cfg(target_os = "macos")]
        if let Some(cores) = super::macos::performance_cores() {
            return cores;
        }
        if !super::has_extras() {
            return System::physical_core_count().unwrap_or(self.0.len());
        }
        let fast = self.0.iter().filter(|cpu| !self.is_slow(cpu));
        fast.unique_by(|cpu| &cpu.core).count()
    }

    /// Whether [`Self::cache_bytes`] is a guess. On macOS it always is, because macOS does not
    /// report the cache that a chip's cores share with its GPU.
    pub fn cache_is_hidden(&self) -> bool {
        self.0.iter().any(|cpu| cpu.cache_bytes.is_none())
    }

    /// The total size of these processors' last-level caches.
    pub fn cache_bytes(&self) -> usize {
        let caches = self.0.iter().unique_by(|cpu| &cpu.cache);
        let sum: Option<usize> = caches.map(|cpu| cpu.cache_bytes).sum();
        sum.unwrap_or(HIDDEN_CACHE_BYTES)
    }

    /// The order in which threads are pinned to processors: every core before any SMT sibling, fast
    /// cores before slow ones, one package before the next, and within a package its caches in
    /// turn, as each cache has its own path to memory.
    pub fn pin_order(&self) -> Vec<usize> {
        let mut taken = BTreeMap::new();
        let mut rank = |group| *taken.entry(group).and_modify(|n| *n += 1).or_insert(0usize);
        let mut ranked = Vec::new();
        for cpu in &self.0 {
            let sibling = rank((None, &cpu.core));
            let turn = rank((Some(sibling), &cpu.cache));
            ranked.push((sibling, self.is_slow(cpu), cpu.package, turn, cpu.id));
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., id)| id).collect()
    }
}

/// Processors that can run at once, under both the affinity mask and the cgroup's quota.
pub fn parallelism() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The processor's name. On Arm Linux it lists the core designs, such as `Cortex-A725 + Cortex-X925`.
pub fn processor_name() -> String {
    let mut system = System::new();
    system.refresh_cpu_list(CpuRefreshKind::nothing());
    let names = system.cpus().iter().map(|cpu| cpu.brand().trim());
    let known = names.filter(|name| !["", "unknown"].contains(name));
    let name = Some(known.unique().join(" + ")).filter(|name| !name.is_empty());
    name.unwrap_or(format!("{} CPU", std::env::consts::ARCH))
}

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use super::*;

    /// Reads processors from files that `file` makes up, given the end of each one's path.
    fn listed(ids: std::ops::Range<usize>, file: fn(usize, &str) -> Option<usize>) -> Processors {
        let read = |id| {
            Processor::read(id, |path| {
                let name = path.trim_start_matches(&format!("system/cpu/cpu{id}/"));
                file(id, name).map(|value| value.to_string())
            })
        };
        Processors(ids.map(read).collect())
    }

    fn two_chiplets(id: usize, name: &str) -> Option<usize> {
        match name {
            "topology/thread_siblings_list" => Some(id / 2),
            "cache/index3/level" => Some(3),
            "cache/index3/shared_cpu_list" => Some(id / 4),
            "cache/index3/size" => Some(16 << 10),
            _ => None,
        }
    }

    #[test]
    fn threads_take_cores_before_siblings_and_caches_in_turn() {
        let processors = listed(0..8, two_chiplets);
        assert_eq!(processors.pin_order(), [0, 4, 2, 6, 1, 5, 3, 7]);
        assert_eq!(processors.cores(), 4);
        assert_eq!(processors.cache_bytes(), 32 << 20);
        assert!(!processors.cache_is_hidden());
    }

    #[test]
    fn efficiency_cores_come_last_and_count_only_by_themselves() {
        assert!(is_listed(3, "0-2,3") && !is_listed(4, "0-2,3"));
        let intel = |id, name: &str| match name {
            "cpu_atom/cpus" => (id < 4).then_some(id),
            _ => two_chiplets(id, name),
        };
        let arm = |id: usize, name: &str| match name {
            "cpu_capacity" => Some([718, 731, 997, 1024][id / 2]),
            _ => two_chiplets(id, name),
        };
        for file in [intel, arm] {
            assert_eq!(listed(0..8, file).pin_order()[..4], [4, 6, 0, 2]);
            assert_eq!(listed(0..8, file).cores(), 2);
            assert_eq!(listed(0..4, file).cores(), 2);
        }
    }

    #[test]
    fn a_second_level_cache_is_not_taken_for_the_last() {
        let processors = listed(0..2, |id, name| match name {
            "cache/index2/level" => Some(2),
            "cache/index2/shared_cpu_list" => Some(id),
            "cache/index2/size" => Some(1024),
            _ => None,
        });
        assert!(processors.cache_is_hidden());
        assert_eq!(processors.cache_bytes(), HIDDEN_CACHE_BYTES);
    }
}
