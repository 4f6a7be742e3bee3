//! Chooses which of a worker's plans to grant, and advises on the limits when none fits.

use fthost_types::{Advice, AvailableMemory, Bytes, Offer};

use crate::rlimits::ProcessLimits;

/// A plan whose cost is within this factor of the fastest counts as equally good, so a large machine is not hoarded.
const NEAR_FASTEST: f64 = 1.05;

/// How a run trades memory for speed among the plans that fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlanPolicy {
    /// Takes the leanest plan within 5% of the fastest that fits.
    NearFastest,
    /// Takes the leanest plan, to leave memory for other runs. If the config has a `memory_budget`, the run may use
    /// that, and chooses as `NearFastest` does.
    Leanest,
}

/// Everything that bounds a run's memory on one device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryLimits {
    /// The value of `--memory`.
    pub experiment_budget: Bytes,
    /// What the experiment's other runs leave of its budget.
    pub unreserved: Bytes,
    /// The config's own `memory_budget`.
    pub memory_budget: Option<Bytes>,
    /// What the machine has free, unless the question is only what a budget would allow.
    pub free: Option<Bytes>,
    /// The worker's `ulimit`s, if they bear on the device's memory.
    pub process: ProcessLimits,
}

impl MemoryLimits {
    /// Returns the tightest of the limits.
    pub fn available(&self) -> Bytes {
        self.unreserved
            .min(self.process.available())
            .min(self.memory_budget.unwrap_or(Bytes::MAX))
            .min(self.free.unwrap_or(Bytes::MAX))
    }

    /// Returns the index of the offer to grant, if any fits. `offers` go from leanest to fastest.
    pub fn choose(&self, offers: &[Offer], available: AvailableMemory, policy: PlanPolicy) -> Option<usize> {
        if policy == PlanPolicy::Leanest && self.memory_budget.is_none() {
            return offers.iter().position(|offer| available.holds(offer));
        }
        let fastest = offers.iter().rfind(|offer| available.holds(offer))?;
        offers.iter().position(|offer| available.holds(offer) && offer.cost <= NEAR_FASTEST * fastest.cost)
    }

    /// Says how to raise the limits to the `leanest` offer, unless the machine itself lacks the memory.
    pub fn advice(&self, leanest: &Offer) -> Option<Advice> {
        let needed = leanest.bytes;
        if self.free.is_some_and(|free| free < needed) {
            return None;
        }
        let mut arguments = Vec::new();
        if self.unreserved < needed {
            let held_by_other_runs = self.experiment_budget - self.unreserved;
            arguments.push(format!("--memory {}MiB", (held_by_other_runs + needed).ceil_mib()));
        }
        if self.memory_budget.is_some_and(|budget| budget < needed) {
            arguments.push(format!("memory_budget={}MiB", needed.ceil_mib()));
        }
        let arguments = arguments.join(" ");
        let change = match self.process.command_for(needed) {
            None => arguments,
            Some(command) if arguments.is_empty() => format!("a shell with `{command}`"),
            Some(command) => format!("{arguments}, in a shell with `{command}`"),
        };
        Some(Advice::new(change, leanest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(unreserved: u64, memory_budget: Option<u64>, free: u64) -> MemoryLimits {
        MemoryLimits {
            experiment_budget: Bytes::mib(100),
            unreserved: Bytes::mib(unreserved),
            memory_budget: memory_budget.map(Bytes::mib),
            free: Some(Bytes::mib(free)),
            process: ProcessLimits::default(),
        }
    }

    #[test]
    fn the_leanest_plan_near_the_fastest_that_fits_is_taken() {
        let offers = [(10, 1.5), (20, 1.2), (30, 1.04), (90, 1.0)].map(|(mib, cost)| Offer {
            bytes: Bytes::mib(mib),
            host_bytes: Bytes::ZERO,
            disk_bytes: Bytes::ZERO,
            cost,
        });
        for (limits, near_fastest, leanest) in [
            (limits(100, None, 100), Some(2), Some(0)),
            (limits(100, Some(29), 100), Some(1), Some(1)),
            (limits(100, None, 10), Some(0), Some(0)),
            (limits(9, None, 100), None, None),
        ] {
            let available = AvailableMemory { device: limits.available(), host: Bytes::ZERO, disk: Bytes::ZERO };
            assert_eq!(limits.choose(&offers, available, PlanPolicy::NearFastest), near_fastest);
            assert_eq!(limits.choose(&offers, available, PlanPolicy::Leanest), leanest);
        }
    }

    #[test]
    fn advice_names_every_limit_in_the_way() {
        let leanest = Offer { bytes: Bytes::mib(50), host_bytes: Bytes::ZERO, disk_bytes: Bytes::ZERO, cost: 1.0 };
        let change = |limits: MemoryLimits| limits.advice(&leanest).map(|advice| advice.change);
        assert_eq!(change(limits(40, None, 99)).unwrap(), "--memory 110MiB");
        assert_eq!(change(limits(40, Some(10), 99)).unwrap(), "--memory 110MiB memory_budget=50MiB");
        assert_eq!(change(limits(100, None, 49)), None);
    }
}
