//! Admission control: decides which plan each rank of a run gets, and holds that memory in the ledgers.
//!
//! A run gets the memory of all its devices together, or of none.

use fthost_protocol::Task;
use fthost_types::{AvailableMemory, Bytes, DeviceKind, Error, Offer, PROCESS_ALLOWANCE, Reason, Result};

use crate::context::RunContext;
use crate::host_memory;
use crate::ledger::{Ledger, Reservation};
use crate::plan_policy::MemoryLimits;
use crate::rlimits::ProcessLimits;
use crate::worker_group::Worker;

/// What one worker answers to its job.
pub(crate) struct WorkerOffers {
    /// The ways in which the worker could run, from leanest to fastest.
    pub plans: Vec<Offer>,
    /// The free space on the disk that the worker would offload to.
    pub free_disk: Bytes,
}

/// What the broker decided for one rank.
pub(crate) struct PlanDecision {
    /// The limits on the device's memory.
    pub limits: MemoryLimits,
    /// What the rank may have of each kind of memory, under all limits.
    pub available: AvailableMemory,
    /// The index of the chosen plan, if any fits.
    pub offer_index: Option<usize>,
    /// Why no plan fits, if the cause is the disk or the host's memory, and not the device's.
    pub obstacle: Option<Error>,
}

/// What one rank holds in the ledgers.
struct RankReservation<'a> {
    device: Reservation<'a>,
    /// The rank's host memory, if its device is one of this machine's GPUs.
    host: Option<Reservation<'a>>,
}

/// What one run holds in the ledgers. Dropping it returns the memory, so the workers must be reaped first.
pub(crate) struct RunReservations<'a> {
    run: &'a RunContext,
    ranks: Vec<RankReservation<'a>>,
    /// What the other runs left of each rank's device when this run began.
    available_at_start: Vec<Bytes>,
}

impl<'a> RunReservations<'a> {
    /// Reserves enough for each worker to plan in. With a budget that is too small even for that, the workers still
    /// plan, so that the refusal can say how much the run needs.
    pub fn new(run: &'a RunContext) -> Self {
        let mut ranks = Vec::new();
        for device in run.devices() {
            let host_ledger = run.experiment.host_ledger.as_ref().filter(|_| device.kind() == DeviceKind::Cuda);
            let host = host_ledger.map(Ledger::reservation);
            ranks.push(RankReservation { device: device.ledger.reservation(), host });
        }
        let _lock = run.experiment.lock_reservations();
        let available_at_start = ranks.iter().map(|rank| rank.device.available()).collect();
        for rank in &mut ranks {
            // A worker plans in host memory. For a worker on the CPU, that is its device's memory.
            rank.host.as_mut().unwrap_or(&mut rank.device).resize(PROCESS_ALLOWANCE);
        }
        Self { run, ranks, available_at_start }
    }

    /// The ranks whose devices are of the same kind as that of `rank`, which is among them. They get the same plan.
    fn peers(&self, rank: usize) -> impl Iterator<Item = usize> {
        let kind = self.run.device(rank).kind();
        (0..self.run.world_size()).filter(move |peer| self.run.device(*peer).kind() == kind)
    }

    /// Returns a size above which no plan will be granted to `rank`.
    pub fn ceiling(&self, rank: usize, worker: &Worker) -> Bytes {
        let mut ceiling = self.peers(rank).map(|peer| self.available_at_start[peer]).min().unwrap_or_default();
        if let Some(memory_budget) = self.run.settings.memory_budget {
            ceiling = ceiling.min(memory_budget);
        }
        if worker.device.kind() == DeviceKind::Cpu {
            ceiling = ceiling.min(self.process_limits(worker).available());
        }
        ceiling
    }

    /// Whether a local worker plans for a given budget or for Slurm's nodes, where this machine's limits do not apply.
    fn plans_for_elsewhere(&self) -> bool {
        let options = self.run.options();
        options.slurm.is_some() || (self.run.task == Task::Plan && options.memory.is_some())
    }

    /// The `ulimit`s that bear on a worker's plan.
    fn process_limits(&self, worker: &Worker) -> ProcessLimits {
        let limits = match &worker.node {
            Some(node) => node.process_limits,
            None if self.plans_for_elsewhere() => ProcessLimits::default(),
            None => self.run.experiment.process_limits,
        };
        limits.for_worker(self.run.threads_per_worker())
    }

    /// Measures what a worker's machine has free for it, whatever the budgets say.
    fn measure_free_memory(&self, worker: &Worker, offers: &WorkerOffers) -> Result<AvailableMemory> {
        let free_disk = offers.free_disk;
        if let Some(node) = &worker.node {
            let for_host = if node.gpu_shares_host_memory { node.memory } else { Bytes::ZERO };
            let device = node.free_gpu_memory.map_or(Bytes::MAX, |free| free - for_host);
            return Ok(AvailableMemory { device, host: node.memory, disk: free_disk });
        }
        if self.plans_for_elsewhere() {
            return Ok(AvailableMemory { device: Bytes::MAX, host: Bytes::MAX, disk: Bytes::MAX });
        }
        // Local ranks share one host and one disk.
        let world_size = self.run.world_size() as u64;
        let host = Bytes(host_memory::free_memory()?.0 / world_size);
        let disk = Bytes(free_disk.0 / world_size);
        if worker.device.hardware.is_integrated_gpu() {
            // Both parts of a plan come out of the same memory, so it is divided between them.
            let for_host = offers.plans.iter().map(|plan| plan.host_bytes).max().unwrap_or_default().min(host);
            return Ok(AvailableMemory { device: host - for_host, host: for_host, disk });
        }
        let device = match worker.device.kind() {
            DeviceKind::Cpu => host,
            DeviceKind::Cuda => worker.device.hardware.free_memory()?,
        };
        Ok(AvailableMemory { device, host, disk })
    }

    /// Chooses a plan for each worker. If the run `will_run` and every worker has a plan that fits, it reserves them.
    pub fn decide(&mut self, workers: &[Worker], offers: &[WorkerOffers], will_run: bool) -> Result<Vec<PlanDecision>> {
        let mut free = Vec::new();
        for (worker, offers) in workers.iter().zip(offers) {
            free.push(self.measure_free_memory(worker, offers)?);
        }

        let _lock = self.run.experiment.lock_reservations();
        let decisions: Vec<_> =
            (0..workers.len()).map(|rank| self.decide_for_rank(rank, workers, &free, &offers[rank].plans)).collect();
        let chosen_plans: Option<Vec<Offer>> =
            decisions.iter().zip(offers).map(|(decision, offers)| Some(offers.plans[decision.offer_index?])).collect();
        if will_run && let Some(plans) = chosen_plans {
            for (reservation, plan) in self.ranks.iter_mut().zip(plans) {
                reservation.device.resize(plan.bytes);
                if let Some(host) = &mut reservation.host {
                    host.resize(plan.host_bytes);
                }
            }
        }
        Ok(decisions)
    }

    /// Chooses among `plans` under the tightest limits of any of the rank's peers, so that all of them choose alike.
    ///
    /// `workers` and `free` are indexed by rank. They hold only rank 0 while one local worker plans for Slurm's ranks.
    fn decide_for_rank(
        &self,
        rank: usize,
        workers: &[Worker],
        free: &[AvailableMemory],
        plans: &[Offer],
    ) -> PlanDecision {
        let free_of_peers = || self.peers(rank).filter_map(|peer| free.get(peer));
        let tightest_peer = self.peers(rank).min_by_key(|peer| self.ranks[*peer].device.available()).unwrap_or(rank);
        let process_limits = self
            .peers(rank)
            .filter_map(|peer| workers.get(peer))
            .map(|worker| self.process_limits(worker))
            .min_by_key(|limits| limits.available())
            .unwrap_or_default();
        let is_cpu = workers[rank].device.kind() == DeviceKind::Cpu;
        let limits = MemoryLimits {
            experiment_budget: self.run.device(tightest_peer).ledger.limit,
            unreserved: self.ranks[tightest_peer].device.available(),
            memory_budget: self.run.settings.memory_budget,
            free: free_of_peers().map(|free| free.device).min(),
            process: if is_cpu { process_limits } else { ProcessLimits::default() },
        };

        let mut host = process_limits.available();
        for free in free_of_peers() {
            host = host.min(free.host);
        }
        if let Some(host_budget) = self.host_budget(rank) {
            host = host.min(host_budget);
        }
        let disk = free_of_peers().map(|free| free.disk).min().unwrap_or_default();
        let available = AvailableMemory { device: limits.available(), host, disk };

        let offer_index = limits.choose(plans, available, self.run.plan_policy);
        let obstacle = match plans.first() {
            Some(leanest) if offer_index.is_none() && leanest.bytes <= available.device => {
                Some(self.disk_or_host_error(rank, leanest, available, process_limits))
            }
            _ => None,
        };
        PlanDecision { limits, available, offer_index, obstacle }
    }

    /// Returns the rank's even share of what the host's ledger has left, if that ledger limits it.
    fn host_budget(&self, rank: usize) -> Option<Bytes> {
        // By default the ledger's limit is what happened to be free, which does not bind a run that only plans.
        if self.run.task == Task::Plan && self.run.options().host_memory.is_none() {
            return None;
        }
        let reservation = self.ranks[rank].host.as_ref()?;
        let gpus = self.peers(rank).count() as u64;
        // What the other ranks hold for planning becomes part of their plans.
        let held_by_peers = (gpus - 1) * PROCESS_ALLOWANCE.0;
        Some(Bytes((reservation.available().0 + held_by_peers) / gpus))
    }

    /// Explains why the `leanest` plan was refused although it fits the device.
    fn disk_or_host_error(
        &self,
        rank: usize,
        leanest: &Offer,
        available: AvailableMemory,
        process_limits: ProcessLimits,
    ) -> Error {
        let Offer { host_bytes, disk_bytes, .. } = *leanest;
        if disk_bytes > available.disk {
            let remedy = "free some, or set TMPDIR to a folder with more";
            let found =
                format!("offloading needs {disk_bytes} of disk for each device, and {} is free", available.disk);
            return Error::failed(Reason::DiskFull, format!("{found}; {remedy}"));
        }
        let found = format!("each GPU also needs {host_bytes} of the host's memory, and {} is free", available.host);
        let message = if let Some(command) = process_limits.command_for(host_bytes) {
            format!("{found}; use a shell with `{command}` or more")
        } else if self.run.options().host_memory.is_some() {
            let gpus = self.peers(rank).count() as u64;
            format!("{found}; submit the job with --host-memory {}MiB or more", gpus * host_bytes.ceil_mib())
        } else {
            found
        };
        Error::failed(Reason::OutOfMemory, message)
    }
}
