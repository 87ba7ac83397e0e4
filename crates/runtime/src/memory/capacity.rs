//! How much host memory this process can have.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// The bytes of RAM in this machine, or what its container allows if that is less.
pub fn host_memory_size() -> usize {
    static SIZE: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: `sysconf` only reads its argument.
        let [pages, size] =
            [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|key| unsafe { libc::sysconf(key) });
        let physical = usize::try_from(pages.saturating_mul(size)).ok().filter(|_| pages > 0);
        physical.into_iter().chain(container_limit()).min().unwrap_or(usize::MAX / 4)
    });
    *SIZE
}

/// The most that arrays may hold together. Linux would promise more, and kill the process when it is touched.
pub fn host_ceiling() -> usize {
    static CEILING: LazyLock<usize> = LazyLock::new(|| {
        let for_the_rest = (host_memory_size() / 8).min(2 << 30);
        swap_size().map_or(usize::MAX, |swap| (host_memory_size() - for_the_rest).saturating_add(swap))
    });
    *CEILING
}

/// `None` on a system whose swap grows as it is needed.
fn swap_size() -> Option<usize> {
    let facts = fs::read_to_string("/proc/meminfo").ok()?;
    let line = facts.lines().find_map(|line| line.strip_prefix("SwapTotal:"))?;
    line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}

/// The least limit of this process's control group and those above it, in either version.
fn container_limit() -> Option<usize> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let files = Path::new(group.trim_start_matches('/'))
            .ancestors()
            .map(|group| Path::new(root).join(group).join(file));
        files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
    };
    fs::read_to_string("/proc/self/cgroup").ok()?.lines().filter_map(limit_of).min()
}
