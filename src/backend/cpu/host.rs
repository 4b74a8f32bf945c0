//! What Linux says of the processors and the memory that this process may use.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

/// Taken for the last cache where the system hides it.
const UNKNOWN_CACHE_BYTES: usize = 64 << 20;

/// One logical processor. Cores and caches go by their lists of processors.
#[derive(Clone, Debug)]
struct Processor {
    id: usize,
    package: usize,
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
            core: field("topology/thread_siblings_list").unwrap_or(id.to_string()),
            cache: cache("shared_cpu_list").unwrap_or_default(),
            cache_bytes: kib.map_or(UNKNOWN_CACHE_BYTES, |kib| kib << 10),
        }
    }
}

/// The calling thread's affinity mask.
pub fn affinity() -> Result<libc::cpu_set_t> {
    // SAFETY: all zeros is the empty set, and the call writes no more than the size given.
    let (status, mask) = unsafe {
        let mut mask: libc::cpu_set_t = std::mem::zeroed();
        let status = libc::sched_getaffinity(0, size_of_val(&mask), &mut mask);
        (status, mask)
    };
    if status != 0 {
        return Err(std::io::Error::last_os_error()).context("cannot read the CPU affinity");
    }
    Ok(mask)
}

/// The processors in the calling thread's affinity mask.
pub struct Processors(Vec<Processor>);

impl Processors {
    pub fn allowed() -> Result<Self> {
        let mask = affinity()?;
        // SAFETY: every id is within the set.
        let ids =
            (0..libc::CPU_SETSIZE as usize).filter(|&id| unsafe { libc::CPU_ISSET(id, &mask) });
        Ok(Self(ids.map(Processor::read).collect()))
    }

    /// Physical cores: SMT siblings count once.
    pub fn cores(&self) -> usize {
        let cores = self.0.iter().map(|cpu| (&cpu.core, ()));
        BTreeMap::from_iter(cores).len()
    }

    /// The sum of their last-level caches.
    pub fn cache_bytes(&self) -> usize {
        let caches = self.0.iter().map(|cpu| (&cpu.cache, cpu.cache_bytes));
        BTreeMap::from_iter(caches).values().sum()
    }

    /// The order in which threads take them: every core before any SMT sibling, one package
    /// before the next, and within a package its caches in turn, as each has its own path to memory.
    pub fn seats(&self) -> Vec<usize> {
        let mut taken = BTreeMap::new();
        let mut rank = |group| *taken.entry(group).and_modify(|n| *n += 1).or_insert(0usize);
        let mut seats = Vec::new();
        for cpu in &self.0 {
            let sibling = rank((None, &cpu.core));
            let turn = rank((Some(sibling), &cpu.cache));
            seats.push((sibling, cpu.package, turn, cpu.id));
        }
        seats.sort_unstable();
        seats.into_iter().map(|(.., id)| id).collect()
    }
}

/// Keeps the calling thread on one processor. Where a sandbox forbids that, it runs unpinned.
pub fn pin(processor: usize) {
    // SAFETY: all zeros is the empty set, and the call only reads it.
    unsafe {
        let mut mask: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(processor, &mut mask);
        libc::sched_setaffinity(0, size_of_val(&mask), &mask);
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

/// Bytes of memory, under the tightest of the machine and this process's cgroups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub total: usize,
    /// Counts file pages that can be dropped.
    pub free: usize,
}

impl Memory {
    pub fn now() -> Result<Self> {
        let meminfo = text("/proc/meminfo").unwrap_or_default();
        let bytes = |key| number(&meminfo, key).map(|kib| kib << 10);
        let machine = Self {
            total: bytes("MemTotal").context("cannot read /proc/meminfo")?,
            free: bytes("MemAvailable").context("cannot read /proc/meminfo")?,
        };
        let cgroups = text("/proc/self/cgroup").unwrap_or_default();
        Ok(machine.within(Path::new("/sys/fs/cgroup"), &cgroups))
    }

    /// Applies the limits of the cgroups listed, of either version, and of their ancestors.
    fn within(mut self, mount: &Path, cgroups: &str) -> Self {
        for line in cgroups.lines() {
            let (folder, group, [limit, usage, prefix]) = match line.split_once(":memory:/") {
                Some((_, group)) => (
                    "memory",
                    group,
                    ["limit_in_bytes", "usage_in_bytes", "total_"],
                ),
                None => match line.strip_prefix("0::/") {
                    Some(group) => ("", group, ["max", "current", ""]),
                    None => continue,
                },
            };
            for group in Path::new(group).ancestors() {
                let file = |name| {
                    text(
                        mount
                            .join(folder)
                            .join(group)
                            .join(format!("memory.{name}")),
                    )
                };
                let bytes = |name| file(name)?.parse::<usize>().ok();
                let Some(limit) = bytes(limit) else { continue };
                let stat = file("stat").unwrap_or_default();
                let pages = |list| number(&stat, &format!("{prefix}{list}_file")).unwrap_or(0);
                let used = bytes(usage).unwrap_or(0);
                let held = used.saturating_sub(pages("active") + pages("inactive"));
                self.total = self.total.min(limit);
                self.free = self.free.min(limit.saturating_sub(held));
            }
        }
        self
    }
}

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// What follows `key` on its line.
fn value<'a>(table: &'a str, key: &str) -> Option<&'a str> {
    let rest = table.lines().find_map(|line| line.strip_prefix(key))?;
    Some(rest.trim_start_matches([':', ' ', '\t']))
}

fn number(table: &str, key: &str) -> Option<usize> {
    value(table, key)?.split(' ').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_cores_before_siblings_and_caches_in_turn() {
        let processor = |id: usize| Processor {
            id,
            package: 0,
            core: (id / 2).to_string(),
            cache: (id / 4).to_string(),
            cache_bytes: 32 << 20,
        };
        let processors = Processors((0..8).map(processor).collect());
        assert_eq!(processors.seats(), [0, 4, 2, 6, 1, 5, 3, 7]);
        assert_eq!(processors.cores(), 4);
        assert_eq!(processors.cache_bytes(), 64 << 20);
    }

    #[test]
    fn the_tightest_cgroup_limits_memory() {
        let mount = tempfile::tempdir().unwrap();
        for (path, content) in [
            ("a/b/memory.max", "max"),
            ("a/memory.max", "1000"),
            ("a/memory.current", "700"),
            (
                "a/memory.stat",
                "anon 400\ninactive_file 200\nactive_file 100",
            ),
            ("memory/c/memory.limit_in_bytes", "500"),
            ("memory/c/memory.usage_in_bytes", "450"),
            (
                "memory/c/memory.stat",
                "inactive_file 1\ntotal_inactive_file 50",
            ),
        ] {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let memory = |total, free| Memory { total, free };
        let within = |cgroups| memory(9000, 8000).within(mount.path(), cgroups);
        assert_eq!(within("0::/a/b"), memory(1000, 600));
        assert_eq!(within("4:memory:/c\n1:cpu:/\n0::/"), memory(500, 100));
        assert_eq!(within("0::/"), memory(9000, 8000));
    }
}
