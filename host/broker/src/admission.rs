//! What one run holds in the ledgers. It gets the memory of all its devices together, or of none.

use std::sync::PoisonError;

use fthost_protocol::Task;
use fthost_types::{AvailableMemory, Bytes, DeviceKind, Error, Offer, PROCESS_ALLOWANCE, Reason, Result};

use crate::ledger::{Ledger, Reservation};
use crate::plan_policy::MemoryLimits;
use crate::supervisor::Supervisor;
use crate::worker_group::Worker;
use crate::{ProcessLimits, host_memory};

pub struct RunReservations<'a> {
    supervisor: &'a Supervisor,
    /// Each has the host's share too, where the device is one of this machine's cards.
    held: Vec<(Reservation<'a>, Option<Reservation<'a>>)>,
    /// What the other runs left of each device when this one began.
    left_at_first: Vec<Bytes>,
}

/// For one worker.
pub struct PlanDecision {
    pub limits: MemoryLimits,
    pub room: AvailableMemory,
    pub offer: Option<usize>,
    /// Why it has no offer, if its device's memory is not the cause.
    pub obstacle: Option<Error>,
}

impl<'a> RunReservations<'a> {
    /// With enough to plan in. A budget too small even for that still gets its answer, which is a refusal.
    pub fn new(supervisor: &'a Supervisor) -> Self {
        let reserve = |place: &'a crate::granted_device::GrantedDevice| {
            let host = supervisor.shared.host_ledger.as_ref().filter(|_| place.device.kind() == DeviceKind::Cuda);
            (place.ledger.reservation(), host.map(Ledger::reservation))
        };
        let mut held: Vec<_> = supervisor.places().map(reserve).collect();
        let _alone = supervisor.shared.reserving.lock().unwrap_or_else(PoisonError::into_inner);
        let left_at_first = held.iter().map(|(device, _)| device.available()).collect();
        held.iter_mut().for_each(|(device, host)| host.as_mut().unwrap_or(device).resize(PROCESS_ALLOWANCE));
        Self { supervisor, held, left_at_first }
    }

    /// The ranks whose devices are of one kind with this one's. They get the same plan.
    fn alike(&self, rank: usize) -> impl Iterator<Item = usize> + use<> {
        let targets: Vec<_> = self.supervisor.places().map(|place| place.device.kind()).collect();
        (0..targets.len()).filter(move |other| targets[*other] == targets[rank])
    }

    /// No plan above this will be granted.
    pub fn ceiling(&self, rank: usize, member: &Worker) -> Bytes {
        let left = self.alike(rank).map(|other| self.left_at_first[other]);
        let under_ulimit =
            (member.place.device.kind() == DeviceKind::Cpu).then(|| self.process_limits(member).available());
        left.chain(self.supervisor.settings.memory_budget).chain(under_ulimit).min().unwrap_or_default()
    }

    /// Whether a local worker plans for a given budget or for Slurm's nodes, so that this machine's limits do not apply.
    fn plans_for_elsewhere(&self) -> bool {
        let Supervisor { shared, task, .. } = self.supervisor;
        shared.options.slurm.is_some() || (*task == Task::Plan && shared.options.memory.is_some())
    }

    /// The `ulimit`s that bear on a worker's plan.
    fn process_limits(&self, member: &Worker) -> ProcessLimits {
        let limits = match &member.node {
            Some(node) => node.process_limits,
            None if self.plans_for_elsewhere() => ProcessLimits::default(),
            None => self.supervisor.shared.process_limits,
        };
        limits.for_worker(self.supervisor.threads())
    }

    /// What a worker's machine has for it. A plan for a given budget, or for other machines, is not asked that.
    fn available_memory(&self, member: &Worker, free_disk: Bytes) -> Result<AvailableMemory> {
        let count = self.held.len() as u64;
        let everything = Bytes::MAX;
        if let Some(node) = &member.node {
            return Ok(AvailableMemory {
                device: node.free_gpu_memory.unwrap_or(everything),
                host: node.memory,
                disk: free_disk,
            });
        } else if self.plans_for_elsewhere() {
            return Ok(AvailableMemory { device: everything, host: everything, disk: everything });
        }
        let host = Bytes(host_memory::free_memory()?.0 / count);
        let device =
            if member.place.device.kind() == DeviceKind::Cpu { host } else { member.place.device.free_memory()? };
        Ok(AvailableMemory { device, host, disk: Bytes(free_disk.0 / count) })
    }

    /// Chooses among each worker's offers and, if `to_run` and all have one that fits, reserves them.
    pub fn decide(
        &mut self,
        members: &[Worker],
        offers: &[(Vec<Offer>, Bytes)],
        to_run: bool,
    ) -> Result<Vec<PlanDecision>> {
        let available_memory =
            members.iter().zip(offers).map(|(member, (_, free_disk))| self.available_memory(member, *free_disk));
        let available_memory = available_memory.collect::<Result<Vec<_>>>()?;
        let _alone = self.supervisor.shared.reserving.lock().unwrap_or_else(PoisonError::into_inner);
        let decisions: Vec<_> = (0..members.len())
            .map(|rank| self.decide_for_rank(rank, members, &available_memory, &offers[rank].0))
            .collect();
        let granted = decisions.iter().zip(offers).map(|(decision, (offers, _))| Some(offers[decision.offer?]));
        for ((device, host), offer) in self.held.iter_mut().zip(granted.collect::<Option<Vec<_>>>().unwrap_or_default())
        {
            if to_run {
                device.resize(offer.bytes);
                host.iter_mut().for_each(|host| host.resize(offer.host_bytes));
            }
        }
        Ok(decisions)
    }

    fn decide_for_rank(
        &self,
        rank: usize,
        members: &[Worker],
        available_memory: &[AvailableMemory],
        offers: &[Offer],
    ) -> PlanDecision {
        let Supervisor { shared, settings, plan_policy, task, .. } = self.supervisor;
        let least = |kind: fn(&AvailableMemory) -> Bytes| {
            self.alike(rank).filter_map(|other| available_memory.get(other)).map(kind).min()
        };
        let tightest = self.alike(rank).min_by_key(|other| self.held[*other].0.available()).unwrap_or(rank);
        let each_process = self.alike(rank).filter_map(|other| members.get(other)).map(|one| self.process_limits(one));
        let process = each_process.min_by_key(|limits| limits.available()).unwrap_or_default();
        let is_cpu = members[rank].place.device.kind() == DeviceKind::Cpu;
        let limits = MemoryLimits {
            budget: shared.places[self.supervisor.places[tightest]].ledger.limit,
            left: self.held[tightest].0.available(),
            memory_budget: settings.memory_budget,
            free: least(|room| room.device),
            process: if is_cpu { process } else { ProcessLimits::default() },
        };
        let is_bounded = *task != Task::Plan || shared.options.host_memory.is_some();
        let cards = self.alike(rank).count() as u64;
        let allowed = self.held[rank].1.as_ref().filter(|_| is_bounded);
        let allowed = allowed.map(|host| Bytes((host.available().0 + (cards - 1) * PROCESS_ALLOWANCE.0) / cards));
        let room = AvailableMemory {
            device: limits.available(),
            host: least(|room| room.host).into_iter().chain(allowed).fold(process.available(), Bytes::min),
            disk: least(|room| room.disk).unwrap_or_default(),
        };

        let offer = limits.choose(offers, room, *plan_policy);
        let obstacle =
            offers.first().filter(|leanest| offer.is_none() && leanest.bytes <= room.device).map(|leanest| {
                let Offer { host_bytes, disk_bytes, .. } = *leanest;
                if disk_bytes > room.disk {
                    let remedy = "free some, or set TMPDIR to a folder with more";
                    let found =
                        format!("offloading needs {disk_bytes} of disk for each device, and {} is free", room.disk);
                    return Error::failed(Reason::DiskFull, format!("{found}; {remedy}"));
                }
                let found =
                    format!("each card also needs {host_bytes} of the host's memory, and {} is free", room.host);
                if let Some(command) = process.command_for(host_bytes) {
                    return Error::failed(
                        Reason::OutOfMemory,
                        format!("{found}; use a shell with `{command}` or more"),
                    );
                }
                let remedy = shared.options.host_memory.map(|_| {
                    format!("; submit the job with --host-memory {}MiB or more", cards * host_bytes.ceil_mib())
                });
                Error::failed(Reason::OutOfMemory, found + &remedy.unwrap_or_default())
            });
        PlanDecision { limits, room, offer, obstacle }
    }
}
