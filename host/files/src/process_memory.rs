//! What a process holds of the host's memory, by its `/proc/PID/status`.

use fthost_types::Bytes;

use crate::system::parse_memory_stat;

/// One reading of a process's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessMemory {
    /// The resident memory that no file backs. It leaves out code, because how much of that the kernel maps is not the
    /// process's doing. Under gVisor it is an upper bound.
    pub allocated: Bytes,
    /// The highest resident memory so far. gVisor knows only the present, so a caller keeps its highest reading.
    pub peak: Bytes,
}

impl ProcessMemory {
    /// Reads the memory of this process.
    pub fn own() -> Option<Self> {
        Self::parse(&std::fs::read_to_string("/proc/self/status").ok()?)
    }

    /// Reads the memory of a process, unless it has ended.
    pub fn of(pid: u32) -> Option<Self> {
        Self::parse(&std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?)
    }

    fn parse(status: &str) -> Option<Self> {
        let field = |key| parse_memory_stat(status, key);
        let resident = field("VmRSS:")?;
        // gVisor has neither `RssAnon` nor `VmHWM`. What is allocated is resident, and lies in the private writable
        // mappings that `VmData` counts, so the smaller of those two bounds it.
        let upper_bound = resident.min(field("VmData:").unwrap_or(resident));
        Some(Self { allocated: field("RssAnon:").unwrap_or(upper_bound), peak: field("VmHWM:").unwrap_or(resident) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_that_gvisor_lacks_are_replaced_by_those_that_it_has() {
        for (status, allocated, peak) in [
            ("VmHWM:\t90 kB\nVmRSS:\t50 kB\nRssAnon:\t20 kB\nVmData:\t30 kB\n", 20, 90),
            ("VmSize:\t900 kB\nVmRSS:\t50 kB\nVmData:\t30 kB\n", 30, 50),
            ("VmSize:\t900 kB\nVmRSS:\t50 kB\nVmData:\t700 kB\n", 50, 50),
        ] {
            let expected = ProcessMemory { allocated: Bytes(allocated << 10), peak: Bytes(peak << 10) };
            assert_eq!(ProcessMemory::parse(status), Some(expected), "{status}");
        }
        assert_eq!(ProcessMemory::parse("State:\tZ (zombie)\n"), None);
    }
}
