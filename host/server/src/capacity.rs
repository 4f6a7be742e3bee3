//! How much of each device, and of the host's memory, the server shares out.

use fthost_broker::{Device, device_names, free_memory};
use fthost_types::{Bytes, Error, Reason, Result};

use crate::Options;
use crate::scheduler_policy::{Machine, MemoryPool};

/// For the server itself, and for checking submitted configs.
const OWN: Bytes = Bytes::mib(512);

fn whole_mib(bytes: Bytes) -> Bytes {
    Bytes::mib(bytes.0 >> 20)
}

/// Nothing is promised that is not free now. The CPU as a device and the host's share come out of the same memory.
pub fn probe(Options { devices, memory, host_memory, .. }: &Options) -> Result<Machine> {
    let too_much = |flag: &str, wanted: Bytes, place: &str, free: Bytes| {
        Error::invalid(Reason::BadValue, format!("{flag}: {wanted} cannot be promised, since {place} has {free} free"))
    };
    let free = free_memory()? - OWN;
    let cpus = devices.iter().filter(|device| matches!(device, Device::Cpu)).count() as u64;
    let usual_host = if cpus == devices.len() as u64 { free.0 / 4 } else { free.0 / 2 };
    let even_share = whole_mib(Bytes((free - host_memory.unwrap_or(Bytes(usual_host))).0 / cpus.max(1)));
    // Beside cards, `--memory` is meant for them.
    let each_cpu =
        memory.map_or(even_share, |asked| if cpus < devices.len() as u64 { asked.min(even_share) } else { asked });
    let all_cpus = Bytes(each_cpu.0.saturating_mul(cpus));
    let host = host_memory.unwrap_or(whole_mib(free - all_cpus));
    if all_cpus + host > free {
        return Err(too_much("--memory and --host-memory", all_cpus + host, "the host", free));
    }

    let pool = |(device, name): (&Device, String)| {
        let Device::Card(card) = device else {
            return Ok(MemoryPool { name, description: "processor".to_owned(), capacity: each_cpu });
        };
        let [free, _] = card.memory()?;
        match memory.unwrap_or(whole_mib(free)) {
            capacity if capacity > free => Err(too_much("--memory", capacity, &name, free)),
            capacity => Ok(MemoryPool { name, description: card.name.clone(), capacity }),
        }
    };
    let mut pools = devices.iter().zip(device_names(devices)).map(pool).collect::<Result<Vec<_>>>()?;
    pools.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
    let description = "guests, compiling, and workers on cards".to_owned();
    Ok(Machine { devices: pools, host: MemoryPool { name: "host".to_owned(), description, capacity: host } })
}
