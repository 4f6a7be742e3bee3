//! The machine's own memory, which unrelated `fthost` processes share.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::Duration;

use fthost_files::kernel_figure;
use fthost_protocol::{Bytes, Error, Result};

const MEMINFO: &str = "/proc/meminfo";

/// A holder commits an arena and lets go. One that takes longer than this is taken to be stuck.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);

/// Held from measuring free memory until a worker has taken its share, so that no two processes
/// count the same bytes. Each lock is on a file that every user can open and nobody has to create:
/// a card's node, or else the host's own figures. All processes take them in one order.
pub(crate) async fn lock(nodes: Vec<Option<&Path>>) -> Vec<File> {
    let open = |path| File::open(path).ok().map(|file| (path, file));
    let files: BTreeMap<_, _> =
        nodes.into_iter().filter_map(|node| node.into_iter().chain([Path::new(MEMINFO)]).find_map(open)).collect();
    let acquire = async {
        for file in files.values() {
            while let Err(TryLockError::WouldBlock) = file.try_lock() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
    };
    let _ = tokio::time::timeout(LOCK_PATIENCE, acquire).await;
    files.into_values().collect()
}

/// What could be taken now without swapping, or passing the limit of any enclosing cgroup.
pub fn free_memory() -> Result<Bytes> {
    let unknown = || Error::failed("io", format!("{MEMINFO}: does not say how much memory is available"));
    let system = kernel_figure(MEMINFO, "MemAvailable:").ok_or_else(unknown)?;
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Ok(cgroup_room(Path::new("/sys/fs/cgroup"), &memberships).map_or(system, |room| room.min(system)))
}

fn cgroup_room(mount: &Path, memberships: &str) -> Option<Bytes> {
    let room_under = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, used, caches) = match controllers {
            "" => (mount.to_owned(), "memory.max", "memory.current", ["active_file", "inactive_file"]),
            _ if controllers.split(',').any(|name| name == "memory") => (
                mount.join("memory"),
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                ["total_active_file", "total_inactive_file"],
            ),
            _ => return None,
        };
        let room_in = |group: &Path| {
            let folder = root.join(group.strip_prefix("/").ok()?);
            let read = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok().map(Bytes);
            // The kernel drops cached file pages before it refuses memory.
            let cached = caches.iter().filter_map(|key| kernel_figure(folder.join("memory.stat"), key)).sum();
            Some(read(limit)? - (read(used)? - cached))
        };
        Path::new(group).ancestors().filter_map(room_in).min()
    };
    memberships.lines().filter_map(room_under).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_cgroup_decides_and_caches_count_as_free() {
        let mount = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "anon 600\ninactive_file 200\nactive_file 100\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "10\n"),
            ("memory/old/memory.limit_in_bytes", "500\n"),
            ("memory/old/memory.usage_in_bytes", "450\n"),
        ] {
            let path = mount.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(cgroup_room(mount.path(), "0::/job/step\n"), Some(Bytes(400)));
        assert_eq!(cgroup_room(mount.path(), "5:cpu:/job\n4:memory:/old\n0::/\n"), Some(Bytes(50)));
        assert_eq!(cgroup_room(mount.path(), "0::/\n"), None);
    }

    #[tokio::test]
    async fn the_lock_keeps_out_a_second_holder() {
        let _held = lock(vec![None, None]).await;
        assert!(matches!(File::open(MEMINFO).unwrap().try_lock(), Err(TryLockError::WouldBlock)));
    }
}
