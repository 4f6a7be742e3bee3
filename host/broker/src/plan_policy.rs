//! Which of a worker's plans to grant, and what to say of the limits when none fits.

use fthost_types::{Advice, AvailableMemory, Bytes, Offer};

use crate::ProcessLimits;

/// A plan this close to the fastest is as good, so a large machine is not hoarded.
const FAST_ENOUGH: f64 = 1.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlanPolicy {
    /// The leanest plan within 5% of the fastest that fits.
    NearFastest,
    /// The leanest plan, to leave room for other runs, unless the config has a `memory_budget`.
    Leanest,
}

/// Everything that bounds one run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MemoryLimits {
    /// `--memory`.
    pub budget: Bytes,
    /// What the experiment's other runs leave of it.
    pub left: Bytes,
    pub memory_budget: Option<Bytes>,
    /// What the machine has free, unless the question is only what a budget would allow.
    pub free: Option<Bytes>,
    /// The worker's `ulimit`s, if they bear on the device's memory.
    pub process: ProcessLimits,
}

impl MemoryLimits {
    pub fn available(&self) -> Bytes {
        [self.memory_budget, self.free].into_iter().flatten().fold(self.left.min(self.process.available()), Bytes::min)
    }

    /// `offers` go from leanest to fastest.
    pub fn choose(&self, offers: &[Offer], room: AvailableMemory, plan_policy: PlanPolicy) -> Option<usize> {
        let mut fitting = offers.iter().enumerate().filter(|(_, offer)| room.holds(offer));
        let (_, fastest) = fitting.clone().next_back()?;
        let is_modest = plan_policy == PlanPolicy::Leanest && self.memory_budget.is_none();
        fitting.find(|(_, offer)| is_modest || offer.cost <= FAST_ENOUGH * fastest.cost).map(|(index, _)| index)
    }

    /// How to raise the limits to the `leanest` offer, unless the machine itself lacks the memory.
    pub fn advice(&self, leanest: &Offer) -> Option<Advice> {
        let needed = leanest.bytes;
        let changes = [
            (self.left < needed).then(|| format!("--memory {}MiB", (self.budget - self.left + needed).ceil_mib())),
            self.memory_budget.filter(|own| *own < needed).map(|_| format!("memory_budget={}MiB", needed.ceil_mib())),
        ];
        let arguments = changes.into_iter().flatten().collect::<Vec<_>>().join(" ");
        let change = match self.process.command_for(needed) {
            None => arguments,
            Some(command) if arguments.is_empty() => format!("a shell with `{command}`"),
            Some(command) => format!("{arguments}, in a shell with `{command}`"),
        };
        self.free.is_none_or(|free| free >= needed).then(|| Advice::new(change, leanest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(left: u64, memory_budget: Option<u64>, free: u64) -> MemoryLimits {
        let [budget, left, free] = [100, left, free].map(Bytes::mib);
        MemoryLimits {
            budget,
            left,
            memory_budget: memory_budget.map(Bytes::mib),
            free: Some(free),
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
        for (limits, fast, modest) in [
            (limits(100, None, 100), Some(2), Some(0)),
            (limits(100, Some(29), 100), Some(1), Some(1)),
            (limits(100, None, 10), Some(0), Some(0)),
            (limits(9, None, 100), None, None),
        ] {
            let room = AvailableMemory { device: limits.available(), host: Bytes::ZERO, disk: Bytes::ZERO };
            assert_eq!(
                [PlanPolicy::NearFastest, PlanPolicy::Leanest].map(|plan_policy| limits.choose(
                    &offers,
                    room,
                    plan_policy
                )),
                [fast, modest]
            );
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
