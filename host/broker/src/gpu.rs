//! NVIDIA cards as NVML shows them. NVML opens no CUDA context, so it takes none of their memory.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use fthost_types::{Bytes, Error, Reason, Result};
use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
const OLDEST_CAPABILITY: i32 = 8;

#[derive(Clone)]
pub struct Card {
    /// The N of `cuda:N`.
    pub number: usize,
    pub name: String,
    pub capability: [i32; 2],
    pub(crate) uuid: String,
    /// Its device file, if it has one.
    pub(crate) node: Option<PathBuf>,
    is_partitioned: bool,
    nvml: Arc<Nvml>,
    index: u32,
}

/// The cards that `CUDA_VISIBLE_DEVICES` leaves, in its order, or else all in the order of
/// `nvidia-smi`. The error says why there are none.
pub fn visible_cards() -> Result<Vec<Card>, String> {
    let listed = std::env::var(VISIBLE).ok();
    if listed.as_deref().is_some_and(|list| ["", "-1"].contains(&list.trim())) {
        return Err(format!("{VISIBLE} hides every card"));
    }
    let nvml = Arc::new(Nvml::init().map_err(|cause| match cause {
        NvmlError::LibloadingError(_) => "no NVIDIA driver is installed".to_owned(),
        other => format!("the NVIDIA driver does not answer: {other}"),
    })?);
    let describe = |index| {
        let device = nvml.device_by_index(index)?;
        let capability = device.cuda_compute_capability()?;
        Ok(Card {
            number: 0,
            name: device.name()?,
            capability: [capability.major, capability.minor],
            uuid: device.uuid()?,
            node: device.minor_number().ok().map(|minor| format!("/dev/nvidia{minor}").into()),
            is_partitioned: device.mig_mode().is_ok_and(|mode| mode.current != 0),
            nvml: Arc::clone(&nvml),
            index,
        })
    };
    let unlisted = |cause| format!("NVML cannot list the cards: {cause}");
    // A card that is lost, or that this user may not open, is not there for CUDA either.
    let mut all = Vec::new();
    let mut faults = Vec::<NvmlError>::new();
    for described in (0..nvml.device_count().map_err(unlisted)?).map(describe) {
        match described {
            Ok(card) => all.push(card),
            Err(cause) => faults.push(cause),
        }
    }
    if let Some(cause) = faults.pop().filter(|_| all.is_empty()) {
        return Err(unlisted(cause));
    }

    let uuids: Vec<_> = all.iter().map(|card| card.uuid.as_str()).collect();
    let order = listed.as_deref().map_or_else(|| (0..all.len()).collect(), |list| select(list, &uuids));
    match (order.is_empty(), listed) {
        (true, Some(list)) => Err(format!("{VISIBLE}={list} names no whole card")),
        (true, None) => Err("the NVIDIA driver finds no card".to_owned()),
        _ => Ok(order.into_iter().enumerate().map(|(number, at)| Card { number, ..all[at].clone() }).collect()),
    }
}

/// Entries are numbers or the beginnings of UUIDs. As in CUDA, the list ends at one that names no card.
fn select(list: &str, uuids: &[&str]) -> Vec<usize> {
    let find = |entry: &str| {
        let mut matching = (0..uuids.len())
            .filter(|at| entry == at.to_string() || (entry.starts_with("GPU-") && uuids[*at].starts_with(entry)));
        matching.next().filter(|_| matching.next().is_none())
    };
    list.split(',').map(str::trim).map_while(find).collect()
}

impl Card {
    /// Why fthost cannot train on it, if it cannot.
    pub fn objection(&self) -> Option<String> {
        let [major, minor] = self.capability;
        if major < OLDEST_CAPABILITY {
            return Some(format!("{self} has compute capability {major}.{minor}, and 8.0 or later is needed"));
        }
        self.is_partitioned.then(|| format!("{self} is partitioned with MIG, which is not supported"))
    }

    pub fn driver_version(&self) -> String {
        self.nvml.sys_driver_version().unwrap_or_else(|cause| cause.to_string())
    }

    /// What is free, and all that it has.
    pub fn memory(&self) -> Result<[Bytes; 2]> {
        let memory = self.nvml.device_by_index(self.index).and_then(|device| device.memory_info());
        memory
            .map(|memory| [memory.free, memory.total].map(Bytes))
            .map_err(|cause| Error::failed(Reason::Device, format!("{self}: {cause}")))
    }

    pub fn charged_to(&self, pid: u32) -> Option<Bytes> {
        let processes = self.nvml.device_by_index(self.index).ok()?.running_compute_processes().ok()?;
        match processes.into_iter().find(|process| process.pid == pid)?.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(Bytes(bytes)),
            UsedGpuMemory::Unavailable => None,
        }
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cuda:{} ({})", self.number, self.name)
    }
}

/// The most that the driver has charged one worker.
pub(crate) struct GpuMemoryMeter<'a> {
    card: &'a Card,
    pid: u32,
    free_before: Option<Bytes>,
    pub peak: Bytes,
}

impl<'a> GpuMemoryMeter<'a> {
    /// Before the worker has opened the card.
    pub fn new(card: &'a Card, pid: u32) -> Self {
        Self { card, pid, free_before: card.memory().ok().map(|[free, _]| free), peak: Bytes::ZERO }
    }

    /// In a container, NVML knows the worker by another pid. What left the card's free memory
    /// while the card was locked for it then stands in.
    pub fn committed(&mut self) {
        if self.sample() == Bytes::ZERO
            && let (Some(before), Ok([free, _])) = (self.free_before, self.card.memory())
        {
            self.peak = before - free;
        }
    }

    pub fn sample(&mut self) -> Bytes {
        self.peak = self.peak.max(self.card.charged_to(self.pid).unwrap_or_default());
        self.peak
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_visible_list_reorders_and_ends_at_its_first_bad_entry() {
        let uuids = ["GPU-aa11", "GPU-aa22", "GPU-bb33"];
        for (list, order) in
            [("2, 0", &[2, 0][..]), ("GPU-b,1", &[2, 1]), ("0,-1,1", &[0]), ("GPU-aa", &[]), ("3,0", &[])]
        {
            assert_eq!(select(list, &uuids), order, "{list}");
        }
    }
}
