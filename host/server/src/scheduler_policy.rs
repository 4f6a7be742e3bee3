//! Which queued job starts next, and why the others wait. Nothing here touches the world.
//!
//! Tenants take turns, the one whose last start is longest ago first, and each one's jobs start in their order.
//! A job that is held back only by its neighbours keeps the devices that are nearest to fitting it: no later job starts
//! there, so what is free on them only grows until it fits.

use std::collections::{BTreeSet, HashMap};

use fthost_types::{Bytes, Error, ErrorCode, Reason, Result};
use serde::{Deserialize, Serialize};

use crate::api::Caps;
use crate::store::{JobId, TenantId};

/// What a job reserves. It is stored, so add to its fields but rename none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResourceRequest {
    /// On each device.
    pub memory: Bytes,
    /// Whether the job named no budget, and so takes less if its cap or the devices shrink.
    pub is_elastic: bool,
    /// For each device that it takes: `cpu`, `cuda` or a device's name.
    pub devices: Vec<String>,
    pub host_memory: Bytes,
}

#[derive(Clone, Debug)]
pub struct MemoryPool {
    pub name: String,
    pub description: String,
    pub capacity: Bytes,
}

/// All that the server shares out.
#[derive(Clone, Debug)]
pub struct Machine {
    pub devices: Vec<MemoryPool>,
    pub host: MemoryPool,
}

/// What a running job has reserved.
#[derive(Clone, Debug)]
pub struct Reservation {
    pub tenant: TenantId,
    /// Indices of the machine's devices.
    pub devices: Vec<usize>,
    pub memory: Bytes,
    pub host_memory: Bytes,
}

/// A tenant with queued jobs, and the oldest of them.
pub struct Candidate<'a> {
    pub tenant: TenantId,
    pub caps: Caps,
    pub job: JobId,
    pub resources: &'a ResourceRequest,
}

pub enum Decision {
    Start(JobId, Reservation),
    /// None can. It says why for each.
    Wait(HashMap<JobId, String>),
}

impl MemoryPool {
    fn matches(&self, selector: &str) -> bool {
        self.name == selector || self.name.split(':').next() == Some(selector)
    }
}

impl Machine {
    /// The devices, and then the host.
    pub fn pools(&self) -> impl Iterator<Item = &MemoryPool> {
        self.devices.iter().chain([&self.host])
    }

    /// A different device for each wish, the one of least `cost` among those that have one. Wishes by name go first.
    fn assign<C: Ord>(&self, selectors: &[String], cost: impl Fn(usize, &[usize]) -> Option<C>) -> Option<Vec<usize>> {
        let (mut order, mut taken): (Vec<_>, _) = ((0..selectors.len()).collect(), Vec::new());
        order.sort_by_key(|at| !selectors[*at].contains(':'));
        for at in &order {
            let open = (0..self.devices.len())
                .filter(|device| self.devices[*device].matches(&selectors[*at]) && !taken.contains(device));
            taken.push(open.filter_map(|device| Some((cost(device, &taken)?, device))).min()?.1);
        }
        let mut placed: Vec<_> = order.into_iter().zip(taken).collect();
        placed.sort_unstable();
        Some(placed.into_iter().map(|(_, device)| device).collect())
    }

    /// The budget of a job that names none.
    pub fn default_memory(&self, selectors: &[String], caps: &Caps) -> Result<Bytes> {
        Ok(self.max_memory(selectors)?.min(Bytes(caps.memory_bytes)))
    }

    /// The most that each of the wished devices could give.
    fn max_memory(&self, selectors: &[String]) -> Result<Bytes> {
        let largest = self.assign(selectors, |device, _| Some(std::cmp::Reverse(self.devices[device].capacity)));
        largest.and_then(|found| found.into_iter().map(|device| self.devices[device].capacity).min()).ok_or_else(|| {
            let names: Vec<_> = self.devices.iter().map(|pool| pool.name.as_str()).collect();
            Error::invalid(
                Reason::NoDevice,
                format!("the job asks for {selectors:?}, and the server's devices are {}", names.join(", ")),
            )
        })
    }

    /// Refuses a job that could not start even on an idle server.
    pub fn check(&self, resources: &ResourceRequest, caps: &Caps) -> Result<()> {
        let ResourceRequest { memory, devices, host_memory, .. } = resources;
        let most = self.max_memory(devices)?;
        let cap = Bytes(caps.memory_bytes);
        let host = self.host.capacity;
        let found = if *memory > cap {
            format!("{memory} on each device, and your cap is {cap}; lower --memory")
        } else if *memory > most {
            format!("{memory} on each device, and the server has {most}; lower --memory")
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
            format!("the job can never start: it asks for {found}"),
        ))
    }

    /// `candidates` are in the order of their turns, and have passed [`check`](Self::check).
    pub fn decide(&self, reservations: &[Reservation], candidates: &[Candidate]) -> Decision {
        let free = |device: usize| self.devices[device].capacity - reserved_on(reservations.iter(), device);
        let host_free = self.host.capacity - reservations.iter().map(|reservation| reservation.host_memory).sum();
        let mut kept = BTreeSet::new();
        let mut host_kept = Bytes::ZERO;
        let mut reasons = HashMap::new();

        for Candidate {
            tenant,
            caps,
            job,
            resources: ResourceRequest { memory, devices: selectors, host_memory, .. },
        } in candidates
        {
            let own = || reservations.iter().filter(|reservation| reservation.tenant == *tenant);
            let allowed = |device: usize, taken: &[usize]| {
                let in_use: BTreeSet<_> =
                    own().flat_map(|reservation| &reservation.devices).chain(taken).chain([&device]).collect();
                let cap = Bytes(caps.memory_bytes);
                *memory <= self.devices[device].capacity
                    && reserved_on(own(), device) + *memory <= cap
                    && in_use.len() as u64 <= caps.devices
            };
            // The tightest fit leaves the most room for a large job.
            let fit = |device: usize, taken: &[usize]| {
                (allowed(device, taken) && !kept.contains(&device) && free(device) >= *memory).then(|| free(device))
            };
            let nearest = |device: usize, taken: &[usize]| {
                allowed(device, taken).then(|| (kept.contains(&device), *memory - free(device)))
            };

            let reason = match (self.assign(selectors, fit), self.assign(selectors, nearest)) {
                _ if own().count() as u64 >= caps.running => {
                    format!("you are at your cap of {} running jobs", caps.running)
                }
                (Some(devices), _) if host_kept + *host_memory <= host_free => {
                    return Decision::Start(
                        *job,
                        Reservation { tenant: *tenant, devices, memory: *memory, host_memory: *host_memory },
                    );
                }
                (None, None) => format!(
                    "with your running jobs, its {memory} would pass your cap of {} on each of {} devices",
                    Bytes(caps.memory_bytes),
                    caps.devices
                ),
                (Some(devices), _) | (None, Some(devices)) => {
                    let name = |device: &usize| &self.devices[*device].name;
                    let reason = if let Some(device) = devices.iter().find(|device| free(**device) < *memory) {
                        format!("it needs {memory} on {}, where {} is free", name(device), free(*device))
                    } else if let Some(device) = devices.iter().find(|device| kept.contains(*device)) {
                        format!("the free memory of {} is kept for a job whose turn is earlier", name(device))
                    } else {
                        format!(
                            "it needs {host_memory} of the host's memory, of which {} is free",
                            host_free - host_kept
                        )
                    };
                    kept.extend(devices);
                    host_kept += *host_memory;
                    reason
                }
            };
            reasons.insert(*job, reason);
        }
        Decision::Wait(reasons)
    }
}

pub fn reserved_on<'a>(reservations: impl Iterator<Item = &'a Reservation>, device: usize) -> Bytes {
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

    fn resources(memory: u64, selectors: &[&str], host_memory: u64) -> ResourceRequest {
        ResourceRequest {
            memory: Bytes(memory),
            is_elastic: false,
            devices: selectors.iter().map(|selector| (*selector).to_owned()).collect(),
            host_memory: Bytes(host_memory),
        }
    }

    #[test]
    fn small_jobs_share_a_card_and_keep_off_the_one_that_a_large_job_waits_for() {
        let machine = machine(&[100, 100]);
        let reservation = |device, memory| Reservation {
            tenant: TenantId(9),
            devices: vec![device],
            memory: Bytes(memory),
            host_memory: Bytes(1),
        };
        let decide = |requests: &[ResourceRequest]| {
            let candidate =
                |(resources, id)| Candidate { tenant: TenantId(id), caps: caps(100, 2, 9), job: JobId(id), resources };
            match machine.decide(
                &[reservation(0, 20), reservation(1, 70)],
                &requests.iter().zip(0..).map(candidate).collect::<Vec<_>>(),
            ) {
                Decision::Start(job, reservation) => format!("{job} starts on {:?}", reservation.devices),
                Decision::Wait(reasons) => reasons[&JobId(1)].clone(),
            }
        };
        assert_eq!(decide(&[resources(90, &["cuda"], 1), resources(30, &["cuda"], 1)]), "1 starts on [1]");
        let too_large = decide(&[resources(90, &["cuda"], 1), resources(31, &["cuda"], 1)]);
        assert_eq!(too_large, "it needs 31 B on cuda:1, where 30 B is free");
        assert!(decide(&[resources(90, &["cuda"], 1), resources(5, &["cuda:0"], 1)]).contains("cuda:0 is kept"));
        assert_eq!(decide(&[resources(10, &["cuda", "cuda:1"], 1)]), "0 starts on [0, 1]");
        assert!(decide(&[resources(10, &["cuda:0"], 9), resources(10, &["cuda:1"], 1)]).contains("host's memory"));
    }

    /// Every tenant always has another job, and jobs end at random.
    #[test]
    fn no_cap_is_passed_and_no_job_starves() {
        for seed in 0..200 {
            let mut random = Mt::new(seed);
            let mut below = |bound: u64| u64::from(random.next_u32()) % bound;
            let machine = machine(&[100, 40 + below(61), 100][..1 + below(3) as usize]);
            let all_caps: Vec<_> = (0..5).map(|_| caps(20 + below(81), 1 + below(3), 1 + below(4))).collect();
            let mut turns = (0..5).collect::<VecDeque<usize>>();
            let mut reservations = Vec::<Reservation>::new();
            let mut heads = HashMap::new();
            for tick in 0..600 {
                for (tenant, caps) in all_caps.iter().enumerate() {
                    while !heads.contains_key(&tenant) {
                        let selectors = [["cuda", "cuda:0", "cuda:1"][below(3) as usize], "cuda"];
                        let next = resources(
                            1 + below([10, 100][tenant % 2]),
                            &selectors[..1 + below(2) as usize],
                            1 + below(4),
                        );
                        heads.extend(machine.check(&next, caps).is_ok().then_some((tenant, (next, tick))));
                    }
                    assert!(tick - heads[&tenant].1 < 150, "seed {seed}: {:?} starves", heads[&tenant]);
                }
                let candidate = |at: &usize| Candidate {
                    tenant: TenantId(*at as i64),
                    caps: all_caps[*at],
                    job: JobId(*at as i64),
                    resources: &heads[at].0,
                };
                match machine.decide(&reservations, &turns.iter().map(candidate).collect::<Vec<_>>()) {
                    Decision::Start(JobId(at), reservation) => {
                        turns.retain(|other| *other != at as usize);
                        turns.push_back(at as usize);
                        heads.remove(&(at as usize));
                        reservations.push(reservation);
                    }
                    Decision::Wait(reasons) => {
                        assert!(reasons.len() == 5 && !reservations.is_empty(), "seed {seed}: {reasons:?}");
                        reservations.remove(below(reservations.len() as u64) as usize);
                    }
                }
                assert!(
                    reservations.iter().map(|reservation| reservation.host_memory).sum::<Bytes>()
                        <= machine.host.capacity
                );
                for (device, pool) in machine.devices.iter().enumerate() {
                    assert!(reserved_on(reservations.iter(), device) <= pool.capacity);
                    for (caps, id) in all_caps.iter().zip(0..) {
                        let own = || reservations.iter().filter(|reservation| reservation.tenant == TenantId(id));
                        let in_use: BTreeSet<_> = own().flat_map(|reservation| &reservation.devices).collect();
                        assert!(
                            reserved_on(own(), device).0 <= caps.memory_bytes
                                && in_use.len() as u64 <= caps.devices
                                && own().count() as u64 <= caps.running
                        );
                    }
                }
            }
        }
    }
}
