use std::sync::{Mutex, MutexGuard, PoisonError};

use fthost_types::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub limit: Bytes,
    pub held: Bytes,
    /// The most that was held at once.
    pub peak: Bytes,
}

/// What an experiment's workers hold of its budget.
pub(crate) struct Ledger {
    pub limit: Bytes,
    /// Under Slurm each worker has a device of its own, and so the whole limit. What is held is then the largest share.
    is_shared: bool,
    state: Mutex<LedgerState>,
}

#[derive(Default)]
struct LedgerState {
    /// None is zero.
    reservations: Vec<Bytes>,
    peak: Bytes,
}

impl Ledger {
    pub fn new(limit: Bytes, is_shared: bool) -> Self {
        Self { limit, is_shared, state: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, LedgerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn held(&self, state: &LedgerState) -> Bytes {
        let reservations = state.reservations.iter().copied();
        if self.is_shared { reservations.sum() } else { reservations.max().unwrap_or_default() }
    }

    pub fn usage(&self) -> Usage {
        let state = self.lock();
        Usage { limit: self.limit, held: self.held(&state), peak: state.peak }
    }

    pub fn reservation(&self) -> Reservation<'_> {
        Reservation { ledger: self, bytes: Bytes::ZERO }
    }
}

/// One worker's share. Dropping it returns it.
pub(crate) struct Reservation<'a> {
    ledger: &'a Ledger,
    bytes: Bytes,
}

impl Reservation<'_> {
    fn available_in(&self, state: &LedgerState) -> Bytes {
        self.ledger.limit - if self.ledger.is_shared { self.ledger.held(state) - self.bytes } else { Bytes::ZERO }
    }

    /// How much this share could be.
    pub fn available(&self) -> Bytes {
        self.available_in(&self.ledger.lock())
    }

    /// To `wanted`, or as near as there is room for.
    pub fn resize(&mut self, wanted: Bytes) {
        let mut state = self.ledger.lock();
        let granted = wanted.min(self.available_in(&state));
        if let Some(own) = state.reservations.iter().position(|share| *share == self.bytes) {
            state.reservations.swap_remove(own);
        }
        state.reservations.extend(Some(granted).filter(|bytes| *bytes > Bytes::ZERO));
        self.bytes = granted;
        state.peak = state.peak.max(self.ledger.held(&state));
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.resize(Bytes::ZERO);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_never_pass_the_limit_and_all_come_back() {
        for (is_shared, held, peak) in [(true, 40, 100), (false, 70, 70)] {
            let ledger = Ledger::new(Bytes(100), is_shared);
            let mut first = ledger.reservation();
            let mut second = ledger.reservation();
            first.resize(Bytes(70));
            second.resize(Bytes(70));
            first.resize(Bytes(10));
            assert_eq!(ledger.usage().held, Bytes(held));
            drop((first, second));
            assert_eq!(ledger.usage(), Usage { limit: Bytes(100), held: Bytes(0), peak: Bytes(peak) });
        }
    }
}
