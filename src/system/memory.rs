//! The memory that this process may use.

use std::path::Path;

use anyhow::{Result, ensure};
use sysinfo::{MemoryRefreshKind, System};

use super::text;
use crate::support::Unsupported;

/// Bytes left free for the rest of the process, and for the file pages that weights are copied from.
const RESERVE: usize = 64 << 20;

/// For each cgroup version: the names of its limit and usage files, and the prefix of its stat totals.
const CGROUP_V1: [&str; 3] = ["limit_in_bytes", "usage_in_bytes", "total_"];
const CGROUP_V2: [&str; 3] = ["max", "current", ""];

pub const HUGE_PAGE: usize = 2 << 20;

/// Asks for transparent huge pages. A system without them refuses, and everything gets small ones.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn advise_huge_pages(start: *const u8, len: usize) {
    #[cfg(target_os = "linux")]
    if super::has_extras() {
        // SAFETY: this advice changes no contents, and an unmapped address is only an error.
        unsafe { libc::madvise(start.cast_mut().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

/// Bytes that can be allocated and written now.
pub fn free_bytes() -> Result<usize> {
    let free = Memory::now()?.free.min(mappable_bytes());
    Ok(free.saturating_sub(RESERVE))
}

/// Fails as [`Unsupported`] unless `bytes` can be allocated and written. An allocation that fails
/// aborts the process, so this comes before each large one.
pub fn require_memory(bytes: usize) -> Result<()> {
    require_address_space(bytes)?;
    require_pages(bytes)
}

/// Fails as `Unsupported` unless `bytes` of address space can be mapped. It does not check free memory.
pub fn require_address_space(bytes: usize) -> Result<()> {
    require(bytes, mappable_bytes())
}

/// Fails as `Unsupported` unless there is free memory to write `bytes` that are already mapped.
pub fn require_pages(bytes: usize) -> Result<()> {
    require(bytes, Memory::now()?.free)
}

fn require(needed: usize, free: usize) -> Result<()> {
    let free = free.saturating_sub(RESERVE);
    if needed <= free {
        return Ok(());
    }
    let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
    Err(Unsupported(format!("needs {needed} MiB of memory, and {free} are free")).into())
}

/// Bytes of address space that `ulimit -v` and `ulimit -d` leave.
fn mappable_bytes() -> usize {
    let [limits, status] = ["limits", "status"].map(|name| text(format!("/proc/self/{name}")));
    let left = |(limit, used)| {
        let used = number(status.as_ref()?, used)? << 10;
        Some(number(limits.as_ref()?, limit)?.saturating_sub(used))
    };
    let kinds = [("Max address space", "VmSize"), ("Max data size", "VmData")];
    kinds
        .into_iter()
        .filter_map(left)
        .min()
        .unwrap_or(usize::MAX)
}

/// Total and free bytes of memory, under the tightest limit of the machine and this process's cgroups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub total: usize,
    /// Includes file pages that can be dropped.
    pub free: usize,
}

impl Memory {
    pub fn now() -> Result<Self> {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let total = system.total_memory() as usize;
        ensure!(total > 0, "the system does not say how much memory it has");
        // On Linux this is `MemAvailable`. On macOS it is the free and inactive pages, whereas the
        // crate's own `available_memory` falls to zero once much is compressed.
        let free = total.saturating_sub(system.used_memory() as usize);
        let machine = Self { total, free };
        let cgroups = text("/proc/self/cgroup").unwrap_or_default();
        Ok(machine.within(Path::new("/sys/fs/cgroup"), &cgroups))
    }

    /// Applies the limits of the cgroups listed, of either version, and of their ancestors.
    fn within(mut self, mount: &Path, cgroups: &str) -> Self {
        for line in cgroups.lines() {
            let (mount, group, [limit, usage, prefix]) = match line.split_once(":memory:/") {
                Some((_, group)) => (mount.join("memory"), group, CGROUP_V1),
                None if line.starts_with("0::/") => (mount.to_owned(), &line[4..], CGROUP_V2),
                None => continue,
            };
            for group in Path::new(group).ancestors() {
                let file = |name| text(mount.join(group).join(format!("memory.{name}")));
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

/// The number that follows `key` on its line.
fn number(table: &str, key: &str) -> Option<usize> {
    let rest = table.lines().find_map(|line| line.strip_prefix(key))?;
    let mut words = rest.trim_start_matches(':').split_whitespace();
    words.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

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
