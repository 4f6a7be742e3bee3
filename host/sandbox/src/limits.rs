//! The limits on what a guest may hold: its memory and its handles.

use fthost_broker::ProcessLimit;
use fthost_types::{Bytes, Error, ErrorCode, Reason};
use wasmtime::ResourceLimiter;

/// The most handles of any kind, files and streams included, that a guest may hold.
pub const MAX_HANDLES: usize = 4096;
/// The most `run` handles that a guest may hold. Runs that have ended count too, since each keeps its log and report.
pub const MAX_OPEN_RUNS: usize = 256;
/// The most `trainer` handles that a guest may hold. One that leaks them usually runs out of budget sooner.
pub const MAX_OPEN_TRAINERS: usize = 32;

/// The part of `ulimit -d` and `ulimit -v` that is kept for the host, since the guest lives in the host's process.
const HOST_SHARE: Bytes = Bytes::mib(256);

/// Holds all of a guest's memories and tables together to one limit. Passing it is a trap, since
/// few guests survive a failed allocation well enough to say what happened.
pub struct GuestMemory {
    /// The value of `--guest-memory`.
    configured_limit: Bytes,
    /// The tightest `ulimit` on the host's process.
    ulimit: Option<ProcessLimit>,
    used: Bytes,
}

impl GuestMemory {
    pub fn new(configured_limit: Bytes, ulimit: Option<ProcessLimit>) -> Self {
        Self { configured_limit, ulimit, used: Bytes::ZERO }
    }

    /// Returns the most memory that the guest may have. Under a tight `ulimit`, the guest and its host get half each.
    pub fn limit(&self) -> Bytes {
        let Some(ulimit) = self.ulimit else { return self.configured_limit };
        let available = ulimit.available();
        let for_host = HOST_SHARE.min(Bytes(available.0 / 2));
        self.configured_limit.min(available - for_host)
    }

    fn over_limit(&self, limit: &str) -> wasmtime::Error {
        let message = format!("the guest was stopped: it asked for {} of memory, past {limit}", self.used);
        Error::new(ErrorCode::OverBudget, Reason::GuestMemory, message).into()
    }

    fn over_ulimit(&self, ProcessLimit { option, limit, .. }: ProcessLimit) -> wasmtime::Error {
        self.over_limit(&format!("what `ulimit -{option} {}` leaves it; raise that limit", limit.0 / 1024))
    }

    /// Counts the growth of a memory or a table from `current` to `desired` elements. Growth past the `maximum` that
    /// the guest itself declared only fails, and growth past our limit traps.
    fn grow(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
        element_bytes: usize,
    ) -> wasmtime::Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.used += Bytes::from(desired.saturating_sub(current).saturating_mul(element_bytes));
        if self.used > self.configured_limit {
            return Err(self.over_limit(&format!("--guest-memory {}", self.configured_limit)));
        }
        if let Some(ulimit) = self.ulimit
            && self.used > self.limit()
        {
            return Err(self.over_ulimit(ulimit));
        }
        Ok(true)
    }
}

impl ResourceLimiter for GuestMemory {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    /// Is called when the kernel refuses the memory. Under a `ulimit` that can happen below our own limit, if the host
    /// has taken more than its share.
    fn memory_grow_failed(&mut self, _cause: wasmtime::Error) -> wasmtime::Result<()> {
        if let Some(ulimit) = self.ulimit {
            return Err(self.over_ulimit(ulimit));
        }
        Ok(())
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memories_and_tables_share_one_limit() {
        let mut memory = GuestMemory::new(Bytes(1000), None);
        assert!(memory.memory_growing(0, 600, None).unwrap());
        assert!(memory.table_growing(0, 40, None).unwrap());
        assert!(memory.memory_growing(0, 100, None).unwrap_err().to_string().contains("--guest-memory"));
    }
}
