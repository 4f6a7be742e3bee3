//! Reads `ulimit -d` and `ulimit -v`, and works out how large a plan they allow.
//!
//! Unlike a cgroup's limit, they bound each process separately, and they count address space that is reserved but
//! never touched.

use std::sync::LazyLock;

use fthost_files::read_memory_stat;
use fthost_types::{Bytes, reserved_address_space};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

/// One limit on a process's memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProcessLimit {
    /// The letter of the `ulimit` option that sets this limit.
    pub option: char,
    pub limit: Bytes,
    /// What the kernel counts against the limit, although no plan includes it.
    overhead: Bytes,
}

impl ProcessLimit {
    /// Returns what the limit leaves for a plan, in whole MiB.
    pub fn available(&self) -> Bytes {
        Bytes::mib((self.limit - self.overhead).0 >> 20)
    }
}

/// The limits of a process, which its workers inherit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ProcessLimits {
    /// `RLIMIT_DATA`, which counts private writable mappings.
    pub data: Option<ProcessLimit>,
    /// `RLIMIT_AS`, which counts every mapping.
    pub address_space: Option<ProcessLimit>,
}

impl ProcessLimits {
    /// Reads the limits of this process. The first call measures the mapped code, so it must precede any guest.
    pub fn current() -> Self {
        static MAPPED_CODE: LazyLock<Bytes> = LazyLock::new(|| {
            let status_bytes = |key| read_memory_stat("/proc/self/status", key).unwrap_or_default();
            // The size varies by a few pages between processes. Rounding keeps that out of plans.
            Bytes::mib((status_bytes("VmSize:") - status_bytes("VmData:")).ceil_mib().next_multiple_of(16))
        });
        let read = |option, resource, overhead| {
            getrlimit(resource).current.map(|limit| ProcessLimit { option, limit: Bytes(limit), overhead })
        };
        Self { data: read('d', Resource::Data, Bytes::ZERO), address_space: read('v', Resource::As, *MAPPED_CODE) }
    }

    /// Adds to each limit's overhead the address space that a worker with `threads` threads reserves but never touches.
    pub(crate) fn for_worker(self, threads: usize) -> Self {
        let add =
            |limit: ProcessLimit| ProcessLimit { overhead: limit.overhead + reserved_address_space(threads), ..limit };
        Self { data: self.data.map(add), address_space: self.address_space.map(add) }
    }

    fn all(self) -> impl Iterator<Item = ProcessLimit> {
        [self.data, self.address_space].into_iter().flatten()
    }

    /// Returns the limit that leaves the least for a plan, if any is set.
    pub fn tightest(self) -> Option<ProcessLimit> {
        self.all().min_by_key(ProcessLimit::available)
    }

    /// Returns the size of the largest plan that the limits allow.
    pub(crate) fn available(self) -> Bytes {
        self.tightest().map_or(Bytes::MAX, |limit| limit.available())
    }

    /// Returns the `ulimit` commands that would allow a plan of `needed` bytes, unless the limits already do.
    pub(crate) fn command_for(self, needed: Bytes) -> Option<String> {
        let mut commands = Vec::new();
        for ProcessLimit { option, overhead, .. } in self.all().filter(|limit| limit.available() < needed) {
            let kib = (needed + overhead).ceil_mib().saturating_mul(1024);
            commands.push(format!("ulimit -{option} {kib}"));
        }
        (!commands.is_empty()).then(|| commands.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_raises_every_limit_that_is_in_the_way_and_no_other() {
        let limit = |option, limit, overhead| {
            Some(ProcessLimit { option, limit: Bytes::mib(limit), overhead: Bytes::mib(overhead) })
        };
        let limits = ProcessLimits { data: limit('d', 100, 10), address_space: limit('v', 200, 50) };
        assert_eq!(limits.available(), Bytes::mib(90));
        assert_eq!(limits.command_for(Bytes::mib(90)), None);
        assert_eq!(limits.command_for(Bytes::mib(91)).unwrap(), "ulimit -d 103424");
        assert_eq!(limits.command_for(Bytes::mib(190)).unwrap(), "ulimit -d 204800; ulimit -v 245760");
    }
}
