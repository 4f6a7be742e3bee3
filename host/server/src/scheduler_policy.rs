//! The scheduling policy: which queued job starts next, on which devices, and why the others wait.
//!
//! Tenants are served round-robin, starting with the one whose last job started longest ago. Each tenant's jobs start
//! first in, first out. If the next job is within its tenant's caps but does not fit yet, the devices that are closest
//! to fitting it are held back for it. No later job starts on them, so their free memory only grows until the job fits,
//! and small jobs cannot starve it.
//!
//! This module does no I/O and keeps no state, so a seeded simulation can test it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use fthost_types::{Bytes, Error, ErrorCode, Reason, Result};
use serde::{Deserialize, Serialize};

use crate::api::Caps;
use crate::ids::{JobId, TenantId};

/// The resources that a job asks for.
///
/// The database stores it as JSON in the column `demand`, so fields may be added but not renamed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResourceRequest {
    /// The memory budget on each device.
    pub memory: Bytes,
    /// Whether the job named no budget, and so accepts less memory if its tenant's cap or the devices shrink.
    pub is_elastic: bool,
    /// One selector for each device that the job needs: `cpu`, `cuda`, or a device's name such as `cuda:1`.
    pub devices: Vec<String>,
    pub host_memory: Bytes,
}

/// The memory of one device, or of the host, that jobs can reserve.
#[derive(Clone, Debug)]
pub struct MemoryPool {
    pub name: String,
    pub description: String,
    pub capacity: Bytes,
}

/// All the memory pools that the server shares out.
#[derive(Clone, Debug)]
pub struct Machine {
    pub devices: Vec<MemoryPool>,
    pub host: MemoryPool,
}

/// The memory that a running job has reserved.
#[derive(Clone, Debug)]
pub struct Reservation {
    pub tenant: TenantId,
    /// The job's devices, as indices into [`Machine::devices`].
    pub devices: Vec<usize>,
    /// The memory that is reserved on each of those devices.
    pub memory: Bytes,
    pub host_memory: Bytes,
}

/// A tenant's oldest queued job, which is the only one of its jobs that may start next.
pub struct Candidate<'a> {
    pub tenant: TenantId,
    pub caps: Caps,
    pub job: JobId,
    pub resources: &'a ResourceRequest,
}

pub enum Decision {
    Start(JobId, Reservation),
    /// No candidate can start. The map gives the reason for each one.
    Wait(HashMap<JobId, String>),
}

impl MemoryPool {
    /// Whether `selector` names this device, or its kind.
    fn matches(&self, selector: &str) -> bool {
        self.name == selector || self.name.split(':').next() == Some(selector)
    }
}

impl Machine {
    /// Returns the devices' pools, and then the host's pool.
    pub fn pools(&self) -> impl Iterator<Item = &MemoryPool> {
        self.devices.iter().chain([&self.host])
    }

    /// Picks a different device for each selector, and returns them in the order of the selectors.
    ///
    /// Each selector gets the matching device of least `cost(device, devices_taken_so_far)`. A device whose cost is
    /// `None` cannot be picked. The result is `None` if some selector is left without a device.
    fn assign<C: Ord>(&self, selectors: &[String], cost: impl Fn(usize, &[usize]) -> Option<C>) -> Option<Vec<usize>> {
        // Selectors that name one device pick first, so that a plain `cuda` cannot take their device.
        let mut picking_order: Vec<usize> = (0..selectors.len()).collect();
        picking_order.sort_by_key(|&index| !selectors[index].contains(':'));

        let mut taken = Vec::new();
        let mut assigned = vec![0; selectors.len()];
        for index in picking_order {
            let (_, cheapest) = (0..self.devices.len())
                .filter(|device| self.devices[*device].matches(&selectors[index]) && !taken.contains(device))
                .filter_map(|device| Some((cost(device, &taken)?, device)))
                .min()?;
            taken.push(cheapest);
            assigned[index] = cheapest;
        }
        Some(assigned)
    }

    /// Returns the memory budget of a job that names none.
    pub fn default_memory(&self, selectors: &[String], caps: &Caps) -> Result<Bytes> {
        Ok(self.max_memory(selectors)?.min(Bytes(caps.memory_bytes)))
    }

    /// Returns the largest budget that an idle server could give a job on each of the selected devices.
    fn max_memory(&self, selectors: &[String]) -> Result<Bytes> {
        let capacity = |device: usize| self.devices[device].capacity;
        if let Some(largest_devices) = self.assign(selectors, |device, _| Some(Reverse(capacity(device))))
            && let Some(smallest_capacity) = largest_devices.into_iter().map(capacity).min()
        {
            return Ok(smallest_capacity);
        }
        let names: Vec<_> = self.devices.iter().map(|pool| pool.name.as_str()).collect();
        Err(Error::invalid(
            Reason::NoDevice,
            format!("the job asks for {selectors:?}, and the server's devices are {}", names.join(", ")),
        ))
    }

    /// Refuses a job that could not start even on an idle server.
    pub fn check_feasible(&self, resources: &ResourceRequest, caps: &Caps) -> Result<()> {
        let ResourceRequest { memory, devices, host_memory, .. } = resources;
        let max_memory = self.max_memory(devices)?;
        let cap = Bytes(caps.memory_bytes);
        let host = self.host.capacity;
        let excess = if *memory > cap {
            format!("{memory} on each device, and your cap is {cap}; lower --memory")
        } else if *memory > max_memory {
            format!("{memory} on each device, and the server has {max_memory}; lower --memory")
        } else if devices.len() as u64 > caps.devices {
            format!("{} devices, and your cap is {}", devices.len(), caps.devices)
        } else if *host_memory > host {
            format!(
                "{host_memory} of the host's memory, and the server has {host}; lower --guest-memory, --workers or --host-memory"
            )
        } else {
            return Ok(());
        };
        Err(Error::new(
            ErrorCode::OverBudget,
            Reason::NeverFits,
            format!("the job can never start: it asks for {excess}"),
        ))
    }

    /// Picks the first candidate that can start beside the running jobs' `reservations`.
    ///
    /// The candidates must be in round-robin order, and must have passed [`check_feasible`](Self::check_feasible).
    pub fn decide(&self, reservations: &[Reservation], candidates: &[Candidate]) -> Decision {
        let mut availability =
            Availability { machine: self, reservations, held_back: BTreeSet::new(), host_held_back: Bytes::ZERO };
        let mut reasons = HashMap::new();
        for candidate in candidates {
            match availability.place(candidate) {
                Ok(reservation) => return Decision::Start(candidate.job, reservation),
                Err(reason) => reasons.insert(candidate.job, reason),
            };
        }
        Decision::Wait(reasons)
    }
}

/// What is left for the next candidate during one call of [`Machine::decide`].
struct Availability<'a> {
    machine: &'a Machine,
    reservations: &'a [Reservation],
    /// The devices that are held back for earlier candidates.
    held_back: BTreeSet<usize>,
    /// The host memory that is held back for earlier candidates.
    host_held_back: Bytes,
}

impl Availability<'_> {
    /// Returns the candidate's reservation if it can start now, and otherwise the reason why it waits.
    ///
    /// If the tenant's own caps are not the reason, this also holds back what the candidate waits for.
    fn place(&mut self, candidate: &Candidate) -> Result<Reservation, String> {
        let Candidate { tenant, caps, resources, .. } = *candidate;
        let ResourceRequest { memory, host_memory, .. } = *resources;
        if self.reservations_of(tenant).count() as u64 >= caps.running {
            return Err(format!("you are at your cap of {} running jobs", caps.running));
        }

        let awaited_devices = match self.best_fit(candidate) {
            Some(devices) if self.host_held_back + host_memory <= self.host_free() => {
                return Ok(Reservation { tenant, devices, memory, host_memory });
            }
            Some(devices) => Some(devices),
            None => self.closest_fit(candidate),
        };
        let Some(awaited_devices) = awaited_devices else {
            return Err(format!(
                "with your running jobs, its {memory} would pass your cap of {} on each of {} devices",
                Bytes(caps.memory_bytes),
                caps.devices
            ));
        };

        let reason = self.explain_wait(resources, &awaited_devices);
        self.held_back.extend(awaited_devices);
        self.host_held_back += host_memory;
        Err(reason)
    }

    /// Picks the fullest devices on which the candidate fits now, which leaves the most room for a large job.
    fn best_fit(&self, candidate: &Candidate) -> Option<Vec<usize>> {
        self.machine.assign(&candidate.resources.devices, |device, taken| {
            let free = self.free(device);
            let fits = self.is_allowed(candidate, device, taken)
                && !self.held_back.contains(&device)
                && free >= candidate.resources.memory;
            fits.then_some(free)
        })
    }

    /// Picks the devices that lack the least memory for the candidate, and prefers those that are not held back.
    fn closest_fit(&self, candidate: &Candidate) -> Option<Vec<usize>> {
        self.machine.assign(&candidate.resources.devices, |device, taken| {
            let shortfall = candidate.resources.memory - self.free(device);
            self.is_allowed(candidate, device, taken).then_some((self.held_back.contains(&device), shortfall))
        })
    }

    /// Whether the device's capacity and the tenant's caps let the candidate use `device` in addition to `taken`.
    fn is_allowed(&self, candidate: &Candidate, device: usize, taken: &[usize]) -> bool {
        let Candidate { tenant, caps, resources, .. } = *candidate;
        let mut devices_in_use = BTreeSet::from([device]);
        devices_in_use.extend(taken);
        for reservation in self.reservations_of(tenant) {
            devices_in_use.extend(&reservation.devices);
        }
        resources.memory <= self.machine.devices[device].capacity
            && reserved_on(self.reservations_of(tenant), device) + resources.memory <= Bytes(caps.memory_bytes)
            && devices_in_use.len() as u64 <= caps.devices
    }

    fn explain_wait(&self, resources: &ResourceRequest, devices: &[usize]) -> String {
        let ResourceRequest { memory, host_memory, .. } = *resources;
        let name = |device: usize| &self.machine.devices[device].name;
        if let Some(&device) = devices.iter().find(|&&device| self.free(device) < memory) {
            format!("it needs {memory} on {}, where {} is free", name(device), self.free(device))
        } else if let Some(&device) = devices.iter().find(|device| self.held_back.contains(device)) {
            format!("the free memory of {} is kept for a job whose turn is earlier", name(device))
        } else {
            let available = self.host_free() - self.host_held_back;
            format!("it needs {host_memory} of the host's memory, of which {available} is free")
        }
    }

    fn reservations_of(&self, tenant: TenantId) -> impl Iterator<Item = &Reservation> {
        self.reservations.iter().filter(move |reservation| reservation.tenant == tenant)
    }

    fn free(&self, device: usize) -> Bytes {
        self.machine.devices[device].capacity - reserved_on(self.reservations.iter(), device)
    }

    fn host_free(&self) -> Bytes {
        self.machine.host.capacity - self.reservations.iter().map(|reservation| reservation.host_memory).sum()
    }
}

/// Returns the memory that `reservations` take on `device`.
fn reserved_on<'a>(reservations: impl Iterator<Item = &'a Reservation>, device: usize) -> Bytes {
    reservations.filter(|reservation| reservation.devices.contains(&device)).map(|reservation| reservation.memory).sum()
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use rand_mt::Mt;

    use super::*;

    fn machine(capacities: &[u64]) -> Machine {
        let pool = |name, capacity| MemoryPool { name, description: String::new(), capacity: Bytes(capacity) };
        let devices = capacities.iter().enumerate().map(|(number, capacity)| pool(format!("cuda:{number}"), *capacity));
        Machine { devices: devices.collect(), host: pool("host".to_owned(), 10) }
    }

    fn caps(memory_bytes: u64, devices: u64, running: u64) -> Caps {
        Caps { memory_bytes, devices, running, queued: 9, hours: 1.0, disk_bytes: 1, sees_names: false }
    }

    fn request(memory: u64, selectors: &[&str], host_memory: u64) -> ResourceRequest {
        ResourceRequest {
            memory: Bytes(memory),
            is_elastic: false,
            devices: selectors.iter().map(|selector| (*selector).to_owned()).collect(),
            host_memory: Bytes(host_memory),
        }
    }

    #[test]
    fn small_jobs_share_a_gpu_and_keep_off_the_one_that_a_large_job_waits_for() {
        let machine = machine(&[100, 100]);
        let reservation = |device, memory| Reservation {
            tenant: TenantId(9),
            devices: vec![device],
            memory: Bytes(memory),
            host_memory: Bytes(1),
        };
        let running = [reservation(0, 20), reservation(1, 70)];
        // Each request belongs to a tenant of its own. If none starts, this returns why the second one waits.
        let decide = |requests: &[ResourceRequest]| {
            let mut candidates = Vec::new();
            for (resources, id) in requests.iter().zip(0..) {
                candidates.push(Candidate { tenant: TenantId(id), caps: caps(100, 2, 9), job: JobId(id), resources });
            }
            match machine.decide(&running, &candidates) {
                Decision::Start(job, reservation) => format!("{job} starts on {:?}", reservation.devices),
                Decision::Wait(reasons) => reasons[&JobId(1)].clone(),
            }
        };
        assert_eq!(decide(&[request(90, &["cuda"], 1), request(30, &["cuda"], 1)]), "1 starts on [1]");
        let too_large = decide(&[request(90, &["cuda"], 1), request(31, &["cuda"], 1)]);
        assert_eq!(too_large, "it needs 31 B on cuda:1, where 30 B is free");
        assert!(decide(&[request(90, &["cuda"], 1), request(5, &["cuda:0"], 1)]).contains("cuda:0 is kept"));
        assert_eq!(decide(&[request(10, &["cuda", "cuda:1"], 1)]), "0 starts on [0, 1]");
        assert!(decide(&[request(10, &["cuda:0"], 9), request(10, &["cuda:1"], 1)]).contains("host's memory"));
    }

    /// A tenant's oldest queued job in the simulation.
    #[derive(Debug)]
    struct QueuedJob {
        resources: ResourceRequest,
        since_tick: u32,
    }

    /// In this simulation every tenant always has another job queued, and running jobs end at random.
    #[test]
    fn no_cap_is_exceeded_and_no_job_starves() {
        for seed in 0..200 {
            let mut random = Mt::new(seed);
            let mut below = |bound: u64| u64::from(random.next_u32()) % bound;
            let capacities = [100, 40 + below(61), 100];
            let machine = machine(&capacities[..1 + below(3) as usize]);
            let all_caps: Vec<_> = (0..5).map(|_| caps(20 + below(81), 1 + below(3), 1 + below(4))).collect();
            let mut round_robin: VecDeque<usize> = (0..5).collect();
            let mut reservations = Vec::<Reservation>::new();
            let mut heads = HashMap::new();
            for tick in 0..600 {
                for (tenant, caps) in all_caps.iter().enumerate() {
                    while !heads.contains_key(&tenant) {
                        let selectors = [["cuda", "cuda:0", "cuda:1"][below(3) as usize], "cuda"];
                        // Half of the tenants submit only small jobs, which could starve the large ones.
                        let memory = 1 + below(if tenant % 2 == 0 { 10 } else { 100 });
                        let device_count = 1 + below(2) as usize;
                        let host_memory = 1 + below(4);
                        let resources = request(memory, &selectors[..device_count], host_memory);
                        if machine.check_feasible(&resources, caps).is_ok() {
                            heads.insert(tenant, QueuedJob { resources, since_tick: tick });
                        }
                    }
                    assert!(tick - heads[&tenant].since_tick < 150, "seed {seed}: {:?} starves", heads[&tenant]);
                }

                let candidate = |tenant: &usize| Candidate {
                    tenant: TenantId(*tenant as i64),
                    caps: all_caps[*tenant],
                    job: JobId(*tenant as i64),
                    resources: &heads[tenant].resources,
                };
                let candidates: Vec<_> = round_robin.iter().map(candidate).collect();
                match machine.decide(&reservations, &candidates) {
                    Decision::Start(JobId(id), reservation) => {
                        let tenant = id as usize;
                        round_robin.retain(|other| *other != tenant);
                        round_robin.push_back(tenant);
                        heads.remove(&tenant);
                        reservations.push(reservation);
                    }
                    Decision::Wait(reasons) => {
                        assert!(reasons.len() == 5 && !reservations.is_empty(), "seed {seed}: {reasons:?}");
                        reservations.remove(below(reservations.len() as u64) as usize);
                    }
                }
                assert_within_capacity_and_caps(&machine, &all_caps, &reservations);
            }
        }
    }

    fn assert_within_capacity_and_caps(machine: &Machine, all_caps: &[Caps], reservations: &[Reservation]) {
        let host_reserved: Bytes = reservations.iter().map(|reservation| reservation.host_memory).sum();
        assert!(host_reserved <= machine.host.capacity);
        for (device, pool) in machine.devices.iter().enumerate() {
            assert!(reserved_on(reservations.iter(), device) <= pool.capacity);
            for (caps, id) in all_caps.iter().zip(0..) {
                let own = || reservations.iter().filter(|reservation| reservation.tenant == TenantId(id));
                let devices_in_use: BTreeSet<_> = own().flat_map(|reservation| &reservation.devices).collect();
                assert!(reserved_on(own(), device).0 <= caps.memory_bytes);
                assert!(devices_in_use.len() as u64 <= caps.devices);
                assert!(own().count() as u64 <= caps.running);
            }
        }
    }
}
