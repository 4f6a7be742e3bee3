//! The account of how much of an experiment's memory budget its workers hold.

use std::sync::{Mutex, MutexGuard, PoisonError};

use fthost_types::Bytes;

/// A snapshot of one budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub limit: Bytes,
    /// What is reserved now.
    pub held: Bytes,
    /// The most that was held at once.
    pub peak: Bytes,
}

/// Records what an experiment's workers hold of one budget.
pub(crate) struct Ledger {
    pub limit: Bytes,
    /// Whether the workers divide the limit among them. Under Slurm they do not: each has a device of its own, and so
    /// the whole limit. What is held is then the largest reservation.
    goes_to_all_ranks: bool,
    state: Mutex<LedgerState>,
}

#[derive(Default)]
struct LedgerState {
    /// The size of each reservation that is not empty.
    reservations: Vec<Bytes>,
    peak: Bytes,
}

impl Ledger {
    pub fn new(limit: Bytes, goes_to_all_ranks: bool) -> Self {
        Self { limit, goes_to_all_ranks, state: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, LedgerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn held(&self, state: &LedgerState) -> Bytes {
        let reservations = state.reservations.iter().copied();
        if self.goes_to_all_ranks { reservations.sum() } else { reservations.max().unwrap_or_default() }
    }

    pub fn usage(&self) -> Usage {
        let state = self.lock();
        Usage { limit: self.limit, held: self.held(&state), peak: state.peak }
    }

    /// Opens a reservation of zero bytes.
    pub fn reservation(&self) -> Reservation<'_> {
        Reservation { ledger: self, bytes: Bytes::ZERO }
    }
}

/// What one worker holds in a ledger. Dropping it returns the bytes.
pub(crate) struct Reservation<'a> {
    ledger: &'a Ledger,
    bytes: Bytes,
}

impl Reservation<'_> {
    fn available_in(&self, state: &LedgerState) -> Bytes {
        if self.ledger.goes_to_all_ranks {
            let held_by_others = self.ledger.held(state) - self.bytes;
            self.ledger.limit - held_by_others
        } else {
            self.ledger.limit
        }
    }

    /// Returns the size to which this reservation could grow.
    pub fn available(&self) -> Bytes {
        self.available_in(&self.ledger.lock())
    }

    /// Resizes the reservation to `wanted`, or to as much of that as is available.
    pub fn resize(&mut self, wanted: Bytes) {
        let mut state = self.ledger.lock();
        let granted = wanted.min(self.available_in(&state));
        // Reservations of one size are interchangeable, so any entry of this size will do.
        if let Some(own) = state.reservations.iter().position(|bytes| *bytes == self.bytes) {
            state.reservations.swap_remove(own);
        }
        if granted > Bytes::ZERO {
            state.reservations.push(granted);
        }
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
    fn reservations_never_pass_the_limit_and_all_come_back() {
        for (goes_to_all_ranks, held, peak) in [(true, 40, 100), (false, 70, 70)] {
            let ledger = Ledger::new(Bytes(100), goes_to_all_ranks);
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
