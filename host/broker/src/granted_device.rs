//! The devices that an experiment was granted, each with its own budget, and which of them a run's config selects.

use fthost_types::{Bytes, DeviceKind, Error, ErrorCode, Reason, Result};

use crate::device::{Device, device_names};
use crate::device_choice::DeviceChoice;
use crate::ledger::Ledger;
use crate::options::Options;

/// One of an experiment's devices, with the ledger of the experiment's budget on it.
pub(crate) struct GrantedDevice {
    pub hardware: Device,
    /// The name by which the config key `device` selects it.
    pub name: String,
    pub ledger: Ledger,
}

impl GrantedDevice {
    /// Names each of the devices in `options`, and opens its ledger.
    pub fn all(options: &Options) -> Result<Vec<Self>> {
        let mut granted = Vec::new();
        for (hardware, name) in options.devices.iter().zip(device_names(&options.devices)) {
            let budget = match (options.memory, &options.slurm) {
                (Some(budget), _) => budget,
                (None, Some(slurm)) => slurm.default_memory(hardware.kind(), options.default_world_size)?,
                (None, None) => hardware.free_memory()?,
            };
            let goes_to_all_ranks = options.slurm.is_none();
            granted.push(Self { hardware: hardware.clone(), name, ledger: Ledger::new(budget, goes_to_all_ranks) });
        }
        Ok(granted)
    }

    pub fn kind(&self) -> DeviceKind {
        self.hardware.kind()
    }

    /// Whether a config may mean this device by `requested`: its name, its kind, or `cpu:0` for the only `cpu`.
    fn matches(&self, requested: &str) -> bool {
        self.name == requested
            || self.name.split(':').next() == Some(requested)
            || requested == format!("{}:0", self.name)
    }

    fn unreserved(&self) -> Bytes {
        self.ledger.limit - self.ledger.usage().held
    }
}

/// Returns the indices of the devices that a config requests, in rank order. A config that names none gets the first
/// `default_world_size` devices.
pub(crate) fn select_devices(
    devices: &[GrantedDevice],
    default_world_size: usize,
    requested: Option<&[String]>,
) -> Result<Vec<usize>> {
    let Some(requested) = requested.filter(|names| *names != ["auto"]) else {
        return Ok((0..default_world_size).collect());
    };
    // Names with a number go first, so that a bare `cuda` does not take a device that was requested by number.
    let (numbered, bare): (Vec<_>, Vec<_>) = requested.iter().partition(|name| name.contains(':'));
    let mut selected = Vec::new();
    for name in numbered.into_iter().chain(bare) {
        selected.push(select_one(devices, &selected, name)?);
    }
    Ok(selected)
}

/// Finds a device for one name, among those not yet `selected`. A bare `cpu` or `cuda` takes the device of its kind
/// with the most unreserved memory.
fn select_one(devices: &[GrantedDevice], selected: &[usize], requested: &str) -> Result<usize> {
    let is_numbered_cpu = requested.strip_prefix("cpu:").is_some_and(|number| number.parse::<usize>().is_ok());
    if !is_numbered_cpu && requested.parse::<DeviceChoice>().is_err() {
        let message = format!("device: found {requested:?}; expected auto, cpu, cpu:N, cuda or cuda:N");
        return Err(Error::invalid(Reason::BadValue, message));
    }
    // `max_by_key` returns the last among equals, so the search runs backwards to prefer the first device.
    let best = (0..devices.len())
        .rev()
        .filter(|index| devices[*index].matches(requested) && !selected.contains(index))
        .max_by_key(|index| devices[*index].unreserved());
    best.ok_or_else(|| {
        let another = if devices.iter().any(|device| device.matches(requested)) { "another " } else { "" };
        let names = devices.iter().map(|device| device.name.as_str()).collect::<Vec<_>>().join(", ");
        let message = format!(
            "device: {another}{requested} is not among this experiment's, which are {names}; list it in --device"
        );
        Error::new(ErrorCode::Denied, Reason::NotGranted, message)
    })
}
