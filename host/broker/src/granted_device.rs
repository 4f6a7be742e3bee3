//! The devices that an experiment was granted, each with its own budget.

use fthost_types::{Error, ErrorCode, Reason, Result};

use crate::ledger::Ledger;
use crate::{Device, DeviceChoice, Options};

pub(crate) struct GrantedDevice {
    pub device: Device,
    /// As the config key `device` names it.
    pub name: String,
    pub ledger: Ledger,
}

/// Several CPU devices are numbered, and so are several cards that are not on this machine.
pub fn device_names(devices: &[Device]) -> Vec<String> {
    let names: Vec<_> = devices.iter().map(Device::to_string).collect();
    let number = |(at, name): (usize, &String)| {
        let count = |names: &[String]| names.iter().filter(|other| *other == name).count();
        if count(&names) > 1 { format!("{name}:{}", count(&names[..at])) } else { name.clone() }
    };
    names.iter().enumerate().map(number).collect()
}

pub(crate) fn places(options: &Options) -> Result<Vec<GrantedDevice>> {
    let place = |(device, name): (Device, String)| {
        let usual = || {
            options
                .slurm
                .as_ref()
                .map_or_else(|| device.free_memory(), |slurm| slurm.default_memory(&device, options.usual_devices))
        };
        Ok(GrantedDevice {
            ledger: Ledger::new(options.memory.map_or_else(usual, Ok)?, options.slurm.is_none()),
            name,
            device,
        })
    };
    options.devices.iter().cloned().zip(device_names(&options.devices)).map(place).collect()
}

/// The indices of the places that a config asks for, which are the first `usual` ones if it names none.
pub(crate) fn choose(places: &[GrantedDevice], usual: usize, asked: Option<&[String]>) -> Result<Vec<usize>> {
    let Some(asked) = asked.filter(|asked| *asked != ["auto"]) else { return Ok((0..usual).collect()) };
    // Those with a number go first, so that no other takes their place.
    let (numbered, others): (Vec<_>, Vec<_>) = asked.iter().partition(|name| name.contains(':'));
    numbered.into_iter().chain(others).try_fold(Vec::new(), |mut taken, name| {
        taken.push(choose_one(places, &taken, name)?);
        Ok(taken)
    })
}

/// `cpu` and `cuda` take the one of their kind with the most room.
fn choose_one(places: &[GrantedDevice], taken: &[usize], asked: &str) -> Result<usize> {
    let is_cpu = asked.strip_prefix("cpu:").is_some_and(|number| number.parse::<usize>().is_ok());
    if !is_cpu && asked.parse::<DeviceChoice>().is_err() {
        return Err(Error::invalid(
            Reason::BadValue,
            format!("device: found {asked:?}; expected auto, cpu, cpu:N, cuda or cuda:N"),
        ));
    }
    let answers = |place: &GrantedDevice| {
        place.name == asked || place.name.split(':').next() == Some(asked) || asked == format!("{}:0", place.name)
    };
    let room = |place: &GrantedDevice| place.ledger.limit - place.ledger.usage().held;
    let found = places
        .iter()
        .enumerate()
        .rev()
        .filter(|(at, place)| answers(place) && !taken.contains(at))
        .max_by_key(|(_, place)| room(place));
    found.map(|(index, _)| index).ok_or_else(|| {
        let names: Vec<_> = places.iter().map(|place| place.name.as_str()).collect();
        let message = format!(
            "device: {}{asked} is not among this experiment's, which are {}; list it in --device",
            if places.iter().any(answers) { "another " } else { "" },
            names.join(", ")
        );
        Error::new(ErrorCode::Denied, Reason::NotGranted, message)
    })
}
