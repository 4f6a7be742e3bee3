//! Measures the free memory of the host, which unrelated `fthost` processes share, under any cgroup limits.

use std::fs;
use std::path::Path;

use fthost_files::read_memory_stat;
use fthost_types::{Bytes, Error, Reason, Result};

pub(crate) const MEMINFO: &str = "/proc/meminfo";

/// Returns how much host memory could be taken now without swapping, or passing the limit of any enclosing cgroup.
pub fn free_memory() -> Result<Bytes> {
    let system = system_available()?;
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let in_cgroups = cgroup_available(Path::new("/sys/fs/cgroup"), &memberships);
    Ok(system.min(in_cgroups.unwrap_or(Bytes::MAX)))
}

/// Returns how much memory the whole machine has available, whatever this process's cgroups allow.
pub(crate) fn system_available() -> Result<Bytes> {
    read_meminfo("MemAvailable")
}

pub(crate) fn system_total() -> Result<Bytes> {
    read_meminfo("MemTotal")
}

fn read_meminfo(key: &str) -> Result<Bytes> {
    read_memory_stat(MEMINFO, &format!("{key}:"))
        .ok_or_else(|| Error::failed(Reason::Io, format!("{MEMINFO}: has no {key}, so the free memory is unknown")))
}

/// Returns the least memory that is available in any cgroup of this process, if any has a limit.
/// `memberships` is the text of `/proc/self/cgroup`.
fn cgroup_available(mount: &Path, memberships: &str) -> Option<Bytes> {
    // A line reads `ID:CONTROLLERS:/GROUP`, and cgroup v2 lists no controllers.
    let available_under = |line: &str| {
        let (_id, rest) = line.split_once(':')?;
        let (controllers, group) = rest.split_once(':')?;
        let ancestors = Path::new(group.strip_prefix('/')?).ancestors();
        if controllers.is_empty() {
            ancestors.filter_map(|group| v2_available(&mount.join(group))).min()
        } else if controllers.split(',').any(|name| name == "memory") {
            ancestors.filter_map(|group| v1_available(&mount.join("memory").join(group))).min()
        } else {
            None
        }
    };
    memberships.lines().filter_map(available_under).min()
}

/// Returns what a cgroup v2 has left below its limit, if it has one.
fn v2_available(group: &Path) -> Option<Bytes> {
    // Past `memory.high` nothing is killed, but the kernel throttles the group until it all but stops.
    let limit = ["memory.max", "memory.high"].into_iter().filter_map(|name| read_bytes(group, name)).min()?;
    let used = read_bytes(group, "memory.current")? - page_cache(group, ["active_file", "inactive_file"]);
    Some(limit - used)
}

/// Returns what a cgroup v1 has left below its limit, if it has one.
fn v1_available(group: &Path) -> Option<Bytes> {
    // A container cannot see the groups above its own, but `hierarchical_memory_limit` is the least of their limits.
    let inherited = read_memory_stat(group.join("memory.stat"), "hierarchical_memory_limit");
    let limit = [read_bytes(group, "memory.limit_in_bytes"), inherited].into_iter().flatten().min()?;
    let cached = page_cache(group, ["total_active_file", "total_inactive_file"]);
    let used = read_bytes(group, "memory.usage_in_bytes")? - cached;
    Some(limit - used)
}

/// Reads the number that a cgroup's file holds. A limit of `max` gives `None`.
fn read_bytes(group: &Path, name: &str) -> Option<Bytes> {
    fs::read_to_string(group.join(name)).ok()?.trim().parse().ok().map(Bytes)
}

/// Returns the size of a cgroup's page cache. It counts as free, since the kernel drops it before it refuses memory.
fn page_cache(group: &Path, keys: [&str; 2]) -> Bytes {
    keys.into_iter().filter_map(|key| read_memory_stat(group.join("memory.stat"), key)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn available(files: &[(&str, &str)], memberships: &str) -> Option<Bytes> {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        cgroup_available(mount.path(), memberships)
    }

    #[test]
    fn the_tightest_enclosing_cgroup_decides_and_caches_count_as_free() {
        let files = [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "anon 600\ninactive_file 200\nactive_file 100\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "10\n"),
            ("memory/old/memory.limit_in_bytes", "500\n"),
            ("memory/old/memory.usage_in_bytes", "450\n"),
        ];
        assert_eq!(available(&files, "0::/job/step\n"), Some(Bytes(400)));
        assert_eq!(available(&files, "5:cpu:/job\n4:memory:/old\n0::/\n"), Some(Bytes(50)));
        assert_eq!(available(&files, "0::/\n"), None);
    }

    #[test]
    fn the_lower_of_memory_high_and_memory_max_decides() {
        for (max, high, expected) in
            [("max", "700", 600), ("1000", "700", 600), ("500", "700", 400), ("500", "max", 400)]
        {
            let files = [("slice/memory.max", max), ("slice/memory.high", high), ("slice/memory.current", "100")];
            assert_eq!(available(&files, "0::/slice/session\n"), Some(Bytes(expected)), "{max} {high}");
        }
    }

    #[test]
    fn a_v1_container_obeys_the_limit_of_a_parent_that_it_cannot_see() {
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.usage_in_bytes", "300\n"),
            ("memory/memory.stat", "hierarchical_memory_limit 1000\ntotal_inactive_file 100\n"),
        ];
        assert_eq!(available(&files, "4:memory:/kubepods/pod1/container\n"), Some(Bytes(800)));
    }
}
