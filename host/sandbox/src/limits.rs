use fthost_broker::ProcessLimit;
use fthost_types::{Bytes, Error, ErrorCode, Reason};
use wasmtime::ResourceLimiter;

/// The most handles of any kind, files and streams included, that a guest may hold.
pub const MAX_HANDLES: usize = 4096;
/// The most `run` handles, ended or not, since each keeps its log and its report.
pub const MAX_OPEN_RUNS: usize = 256;
/// The most `trainer` handles. The budget usually ends a leak of them sooner.
pub const MAX_OPEN_TRAINERS: usize = 32;

/// What a guest leaves to its host of `ulimit -d` and `ulimit -v`, which bound the two together.
const HOST_SHARE: Bytes = Bytes::mib(256);

/// Holds all of a guest's memories and tables together to one limit. Passing it is a trap, since
/// few guests survive a failed allocation well enough to say what happened.
pub struct GuestMemory {
    /// `--guest-memory`.
    asked: Bytes,
    /// The tightest `ulimit` on the host's process.
    ulimit: Option<ProcessLimit>,
    used: Bytes,
}

impl GuestMemory {
    pub fn new(asked: Bytes, ulimit: Option<ProcessLimit>) -> Self {
        Self { asked, ulimit, used: Bytes::ZERO }
    }

    /// The most that the guest may have. Under a tight `ulimit`, the guest and its host get half each.
    pub fn limit(&self) -> Bytes {
        let Some(room) = self.ulimit.map(|ulimit| ulimit.available()) else { return self.asked };
        self.asked.min(room - HOST_SHARE.min(Bytes(room.0 / 2)))
    }

    fn stopped_by(&self, obstacle: &str) -> wasmtime::Error {
        let message = format!("the guest was stopped: it asked for {} of memory, past {obstacle}", self.used);
        Error::new(ErrorCode::OverBudget, Reason::GuestMemory, message).into()
    }

    fn stopped_by_ulimit(&self, ProcessLimit { option, limit, .. }: ProcessLimit) -> wasmtime::Error {
        self.stopped_by(&format!("what `ulimit -{option} {}` leaves it; raise that limit", limit.0 / 1024))
    }

    fn grow(&mut self, [current, desired]: [usize; 2], maximum: Option<usize>, unit: usize) -> wasmtime::Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.used += Bytes::from(desired.saturating_sub(current).saturating_mul(unit));
        match self.ulimit {
            _ if self.used > self.asked => Err(self.stopped_by(&format!("--guest-memory {}", self.asked))),
            Some(ulimit) if self.used > self.limit() => Err(self.stopped_by_ulimit(ulimit)),
            _ => Ok(true),
        }
    }
}

impl ResourceLimiter for GuestMemory {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow([current, desired], maximum, 1)
    }

    /// The kernel refused the memory. Under a `ulimit` that can happen early, if the host has taken more than its share.
    fn memory_grow_failed(&mut self, _cause: wasmtime::Error) -> wasmtime::Result<()> {
        self.ulimit.map_or(Ok(()), |ulimit| Err(self.stopped_by_ulimit(ulimit)))
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow([current, desired], maximum, size_of::<usize>())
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
