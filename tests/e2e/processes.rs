//! Inspects processes through `/proc`, signals them, and waits for conditions.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

/// Returns the children of `pid`, including any that have exited and not been reaped.
pub fn children(pid: u32) -> Vec<u32> {
    let is_child = |child: &u32| stat(*child).is_some_and(|fields| fields[1] == pid.to_string());
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(is_child)
        .collect()
}

/// Returns the fields of `/proc/PID/stat` that follow the name. The state is first, and the parent's id second.
fn stat(pid: u32) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

/// Returns whether the process exists and is not a zombie.
pub fn is_alive(pid: u32) -> bool {
    stat(pid).is_some_and(|fields| fields[0] != "Z")
}

/// Returns a size in bytes from `/proc/PID/status`, such as `VmHWM:`.
pub fn memory(pid: u32, key: &str) -> Option<u64> {
    fthost_files::read_memory_stat(format!("/proc/{pid}/status"), key).map(|bytes| bytes.0)
}

/// Counts the process's open file descriptors.
pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Polls until `condition` holds. The time limit is only there so that a failing test does not hang.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(120), "never happened: {what}");
        // A long wait polls less often, to leave the processors to the work that it waits for.
        std::thread::sleep((started.elapsed() / 20).clamp(Duration::from_millis(5), Duration::from_millis(100)));
    }
}
