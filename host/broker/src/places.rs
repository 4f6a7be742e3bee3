//! The devices that an experiment was granted, each with its own budget.

use fthost_protocol::{Bytes, Error, ErrorCode, Result};

use crate::ledger::Ledger;
use crate::{Device, DeviceChoice};

pub(crate) struct Place {
    pub device: Device,
    /// As the config key `device` names it.
    pub name: String,
    pub ledger: Ledger,
}

/// Several CPU devices are numbered.
pub fn device_names(devices: &[Device]) -> Vec<String> {
    let (cpus, mut numbers) = (devices.iter().filter(|device| matches!(device, Device::Cpu)).count(), 0..);
    let name = |device: &Device| match device {
        Device::Cpu if cpus > 1 => format!("cpu:{}", numbers.next().unwrap_or_default()),
        _ => device.to_string(),
    };
    devices.iter().map(name).collect()
}

pub(crate) fn places(devices: &[Device], memory: Option<Bytes>) -> Result<Vec<Place>> {
    let place = |(device, name): (Device, String)| {
        Ok(Place { ledger: Ledger::new(memory.map_or_else(|| device.free_memory(), Ok)?), name, device })
    };
    devices.iter().cloned().zip(device_names(devices)).map(place).collect()
}

/// The index of the place that a config asks for. `cpu` and `cuda` take the one of their kind with the most room.
pub(crate) fn choose(places: &[Place], asked: Option<&str>) -> Result<usize> {
    let Some(asked) = asked.filter(|asked| *asked != "auto") else { return Ok(0) };
    let is_cpu = asked.strip_prefix("cpu:").is_some_and(|number| number.parse::<usize>().is_ok());
    if !is_cpu && asked.parse::<DeviceChoice>().is_err() {
        return Err(Error::invalid(
            "bad-value",
            format!("device: found {asked:?}; expected auto, cpu, cpu:N, cuda or cuda:N"),
        ));
    }
    let answers = |place: &Place| {
        place.name == asked || place.name.split(':').next() == Some(asked) || asked == format!("{}:0", place.name)
    };
    let room = |place: &Place| place.ledger.limit - place.ledger.usage().held;
    let found =
        places.iter().enumerate().rev().filter(|(_, place)| answers(place)).max_by_key(|(_, place)| room(place));
    found.map(|(index, _)| index).ok_or_else(|| {
        let names: Vec<_> = places.iter().map(|place| place.name.as_str()).collect();
        let message = format!(
            "device: {asked} is not among this experiment's, which are {}; list it in --device",
            names.join(", ")
        );
        Error::new(ErrorCode::Denied, "not-granted", message)
    })
}
