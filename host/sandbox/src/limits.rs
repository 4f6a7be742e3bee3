use fthost_protocol::{Bytes, Error, ErrorCode};
use wasmtime::ResourceLimiter;

/// The most handles of any kind, files and streams included, that a guest may hold.
pub const MAX_HANDLES: usize = 4096;
/// The most `run` handles, ended or not, since each keeps its log and its report.
pub const MAX_OPEN_RUNS: usize = 256;
/// The most `trainer` handles. The budget usually ends a leak of them sooner.
pub const MAX_OPEN_TRAINERS: usize = 32;

/// Holds all of a guest's memories and tables together to one limit. Passing it is a trap, since
/// few guests survive a failed allocation well enough to say what happened.
pub struct GuestMemory {
    limit: Bytes,
    used: Bytes,
}

impl GuestMemory {
    pub fn new(limit: Bytes) -> Self {
        Self { limit, used: Bytes::ZERO }
    }

    fn grow(&mut self, [current, desired]: [usize; 2], maximum: Option<usize>, unit: usize) -> wasmtime::Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.used = self.used + Bytes::from(desired.saturating_sub(current).saturating_mul(unit));
        if self.used > self.limit {
            let message = format!(
                "the guest was stopped: it asked for {} of memory, past --guest-memory {}",
                self.used, self.limit
            );
            return Err(Error::new(ErrorCode::OverBudget, "guest-memory", message).into());
        }
        Ok(true)
    }
}

impl ResourceLimiter for GuestMemory {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        self.grow([current, desired], maximum, 1)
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
        let mut memory = GuestMemory::new(Bytes(1000));
        assert!(memory.memory_growing(0, 600, None).unwrap());
        assert!(memory.table_growing(0, 40, None).unwrap());
        assert!(memory.memory_growing(0, 100, None).unwrap_err().to_string().contains("--guest-memory"));
    }
}
