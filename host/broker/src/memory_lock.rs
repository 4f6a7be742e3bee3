//! The locks that keep unrelated `fthost` processes from counting the same free memory.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{major, minor};
use tokio::time::{Instant, sleep};

use crate::host_memory::MEMINFO;

/// A holder only commits an arena before it unlocks, so one that takes longer than this is taken to be stuck.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// A shorter wait is usual when runs start together, and gets no notice.
const NOTICE_AFTER: Duration = Duration::from_secs(2);
const RETRY_EVERY: Duration = Duration::from_millis(5);

/// Takes the lock of each device, which is held from measuring free memory until a worker has committed its share.
/// Dropping the returned files releases the locks.
///
/// Each lock is on a file that every user can open and nobody has to create: a GPU's device file, or else
/// `/proc/meminfo`. `notice` is told of a long wait, and of giving up.
pub(crate) async fn lock(device_files: Vec<Option<&Path>>, notice: impl Fn(String)) -> Vec<File> {
    lock_within(MAX_WAIT, device_files, |path| File::open(path), notice).await
}

async fn lock_within(
    max_wait: Duration,
    device_files: Vec<Option<&Path>>,
    open: impl Fn(&Path) -> io::Result<File>,
    notice: impl Fn(String),
) -> Vec<File> {
    let deadline = Instant::now() + max_wait;
    let lock_file = async |path: &Path| -> io::Result<File> {
        let file = open(path)?;
        if acquire(&file, Instant::now() + NOTICE_AFTER).await? {
            return Ok(file);
        }
        let name = path.display();
        let holder = describe_holder(&file);
        let seconds = max_wait.as_secs();
        notice(format!("waiting up to {seconds} s for the machine's memory lock ({name}), which is held by {holder}"));
        if !acquire(&file, deadline).await? {
            notice(format!(
                "going on without the machine's memory lock ({name}); its holder may count the same free memory"
            ));
        }
        Ok(file)
    };

    // All processes take the locks in one order, so they cannot deadlock: by path, and then the host's.
    let mut needs_host_lock = device_files.contains(&None);
    let paths: BTreeSet<&Path> = device_files.into_iter().flatten().collect();
    let mut files = Vec::new();
    for path in paths {
        match lock_file(path).await {
            Ok(file) => files.push(file),
            // gVisor's device files cannot be locked.
            Err(_) => needs_host_lock = true,
        }
    }
    if needs_host_lock {
        match lock_file(Path::new(MEMINFO)).await {
            Ok(file) => files.push(file),
            Err(cause) => notice(format!(
                "going on without the machine's memory lock ({MEMINFO}: {cause}); a run that starts at the same \
                 time may count the same free memory"
            )),
        }
    }
    files
}

/// Tries to lock `file` until `deadline`. Returns false if another process still holds the lock then.
async fn acquire(file: &File, deadline: Instant) -> io::Result<bool> {
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(cause)) => return Err(cause),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return Ok(false),
            Err(TryLockError::WouldBlock) => sleep(RETRY_EVERY).await,
        }
    }
}

/// Names the lock's holder for a notice, and says how to wake it if it is stopped.
fn describe_holder(file: &File) -> String {
    let Some(pid) = holder_pid(file) else { return "another process".to_owned() };
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    if status.contains("\nState:\tT") {
        format!("process {pid}; that process is stopped, and `kill -CONT {pid}` lets it go on")
    } else {
        format!("process {pid}")
    }
}

/// Finds the process that holds the lock, unless it is in another PID namespace.
fn holder_pid(file: &File) -> Option<u32> {
    let metadata = file.metadata().ok()?;
    let identity = format!("{:02x}:{:02x}:{}", major(metadata.dev()), minor(metadata.dev()), metadata.ino());
    // A line reads `1: FLOCK  ADVISORY  WRITE 4321 00:16:4026532027 0 EOF`.
    let locks = fs::read_to_string("/proc/locks").ok()?;
    locks.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "FLOCK", _, _, pid, locked, ..] if locked == identity => pid.parse().ok().filter(|pid| *pid > 0),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use rustix::fs::{Mode, OFlags};

    use super::*;

    /// Opens a file in such a way that locking it fails.
    fn open_unlockable(path: &Path) -> io::Result<File> {
        Ok(rustix::fs::open(path, OFlags::PATH, Mode::empty())?.into())
    }

    #[tokio::test]
    async fn a_device_file_that_cannot_be_locked_is_replaced_by_the_hosts_lock() {
        let host_file = tempfile::NamedTempFile::new().unwrap();
        let open = |path: &Path| if path == Path::new(MEMINFO) { host_file.reopen() } else { open_unlockable(path) };
        let _held = lock_within(MAX_WAIT, vec![Some(Path::new("/dev/null"))], open, |text| panic!("{text}")).await;
        assert!(matches!(host_file.as_file().try_lock(), Err(TryLockError::WouldBlock)));
    }

    #[tokio::test]
    async fn a_run_says_so_if_no_file_can_be_locked() {
        let notices = RefCell::new(Vec::new());
        let device_files = vec![Some(Path::new("/dev/null"))];
        lock_within(MAX_WAIT, device_files, open_unlockable, |text| notices.borrow_mut().push(text)).await;
        let [notice]: [String; 1] = notices.take().try_into().unwrap();
        assert!(notice.contains("going on without the machine's memory lock (/proc/meminfo: "), "{notice}");
    }

    #[tokio::test]
    async fn the_lock_keeps_out_a_second_holder() {
        let _held = lock(vec![None, None], drop).await;
        assert!(matches!(File::open(MEMINFO).unwrap().try_lock(), Err(TryLockError::WouldBlock)));
    }

    #[tokio::test]
    async fn a_run_says_what_it_waits_for_and_that_it_gives_up() {
        let device_file = tempfile::NamedTempFile::new().unwrap();
        let notices = RefCell::new(Vec::new());
        let take = || {
            lock_within(
                Duration::ZERO,
                vec![Some(device_file.path())],
                |path| File::open(path),
                |text| notices.borrow_mut().push(text),
            )
        };
        let _held = take().await;
        assert!(notices.borrow().is_empty());

        take().await;
        let [waiting, giving_up]: [String; 2] = notices.take().try_into().unwrap();
        assert!(
            waiting.contains(&format!("memory lock ({}), which is held by", device_file.path().display())),
            "{waiting}"
        );
        assert!(giving_up.contains("going on without"), "{giving_up}");
    }
}
