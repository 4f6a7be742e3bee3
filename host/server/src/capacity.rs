//! Works out, at start-up, how much memory of each device and of the host the server can share out.

use fthost_broker::{Device, device_names, free_memory};
use fthost_types::{Bytes, Error, Reason, Result};

use crate::options::Options;
use crate::scheduler_policy::{Machine, MemoryPool};

/// The host memory that is set aside for the server itself, and for planning submitted configs.
const SERVER_MEMORY: Bytes = Bytes::mib(512);

/// How the host's memory is divided. A CPU device has no memory of its own, so it takes a share too.
struct HostMemorySplit {
    per_cpu_device: Bytes,
    /// The capacity of the `host` pool, for jobs' processes and GPU workers.
    host_pool: Bytes,
}

/// Measures the free memory, and sizes the memory pools. It refuses to promise memory that is not free now.
pub fn probe(options: &Options) -> Result<Machine> {
    let split = split_host_memory(options)?;
    let mut devices = Vec::new();
    for (device, name) in options.devices.iter().zip(device_names(&options.devices)) {
        let Device::Gpu(gpu) = device else {
            devices.push(MemoryPool { name, description: "processor".to_owned(), capacity: split.per_cpu_device });
            continue;
        };
        let free = gpu.memory()?.free;
        let capacity = options.memory.unwrap_or(round_down_to_mib(free));
        if capacity > free {
            return Err(not_enough_memory("--memory", capacity, &name, free));
        }
        devices.push(MemoryPool { name, description: gpu.name.clone(), capacity });
    }
    // Comparing lengths first puts `cuda:2` before `cuda:10`.
    devices.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));

    let host = MemoryPool {
        name: "host".to_owned(),
        description: "guests, compiling, and workers on cards".to_owned(),
        capacity: split.host_pool,
    };
    Ok(Machine { devices, host })
}

fn split_host_memory(options: &Options) -> Result<HostMemorySplit> {
    let free = free_memory()? - SERVER_MEMORY;
    let cpu_count = options.devices.iter().filter(|device| matches!(device, Device::Cpu)).count() as u64;
    let has_gpus = cpu_count < options.devices.len() as u64;

    let default_host_pool = Bytes(if has_gpus { free.0 / 2 } else { free.0 / 4 });
    let left_for_cpus = free - options.host_memory.unwrap_or(default_host_pool);
    let even_share = round_down_to_mib(Bytes(left_for_cpus.0 / cpu_count.max(1)));
    let per_cpu_device = match options.memory {
        // On a server with GPUs, `--memory` is meant for the GPUs, so it is only an upper bound for a CPU device.
        Some(memory) if has_gpus => memory.min(even_share),
        Some(memory) => memory,
        None => even_share,
    };

    let all_cpu_devices = Bytes(per_cpu_device.0.saturating_mul(cpu_count));
    let host_pool = options.host_memory.unwrap_or(round_down_to_mib(free - all_cpu_devices));
    let total = all_cpu_devices + host_pool;
    if total > free {
        return Err(not_enough_memory("--memory and --host-memory", total, "the host", free));
    }
    Ok(HostMemorySplit { per_cpu_device, host_pool })
}

fn round_down_to_mib(bytes: Bytes) -> Bytes {
    Bytes::mib(bytes.0 >> 20)
}

fn not_enough_memory(flag: &str, wanted: Bytes, place: &str, free: Bytes) -> Error {
    Error::invalid(Reason::BadValue, format!("{flag}: {wanted} cannot be promised, since {place} has {free} free"))
}
