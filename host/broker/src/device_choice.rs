//! Parses a value of `--device`, and finds the devices on this machine that it grants.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::str::FromStr;

use fthost_protocol::{Inspection, Status};
use fthost_types::{Bytes, Error, Reason, Result};

use crate::device::Device;
use crate::gpu::{Gpu, visible_gpus};
use crate::inspection::inspect;

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The usable GPU with the most free memory, or else the CPU.
    Auto,
    Cpu,
    /// The GPU with this number or, without a number, the usable GPU with the most free memory.
    Cuda(Option<usize>),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(None)),
            _ => match text.strip_prefix("cuda:").map(str::parse) {
                Some(Ok(number)) => Ok(Self::Cuda(Some(number))),
                _ => Err("expected one of auto, cpu, cuda and cuda:N"),
            },
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(None) => f.write_str("cuda"),
            Self::Cuda(Some(number)) => write!(f, "cuda:{number}"),
        }
    }
}

/// Which device a choice that left it open fell on, and why any GPU was passed over.
pub struct Explanation {
    pub best: String,
    pub problems: Vec<String>,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device: {}", self.best)?;
        self.problems.iter().try_for_each(|problem| write!(f, "; {problem}"))
    }
}

impl Device {
    /// Returns the devices that `choice` grants, the best first. If the choice left the device open, it also returns
    /// an explanation for the user.
    pub async fn choose(choice: DeviceChoice) -> Result<(Vec<Self>, Option<Explanation>)> {
        let number = match choice {
            DeviceChoice::Cpu => return Ok((vec![Self::Cpu], None)),
            DeviceChoice::Auto => None,
            DeviceChoice::Cuda(number) => number,
        };
        let mut problems = Vec::new();
        let gpus = usable_gpus(number, &mut problems).await?;
        let best = match gpus.first() {
            Some(gpu) => gpu.to_string(),
            None if choice == DeviceChoice::Auto => "cpu".to_owned(),
            None => {
                let message = format!("--device cuda: {}; `fthost doctor` says more", problems.join("; "));
                return Err(Error::invalid(Reason::NoDevice, message));
            }
        };
        let explanation = number.is_none().then_some(Explanation { best, problems });

        let mut devices: Vec<_> = gpus.into_iter().map(Self::Gpu).collect();
        if choice == DeviceChoice::Auto {
            devices.push(Self::Cpu);
        }
        Ok((devices, explanation))
    }
}

/// Returns the GPUs that fthost can train on, the one with the most free memory first. With a `number`, only that GPU
/// is considered. Each reason for leaving a GPU out is added to `problems`.
async fn usable_gpus(number: Option<usize>, problems: &mut Vec<String>) -> Result<Vec<Gpu>> {
    let mut gpus = match visible_gpus() {
        Ok(gpus) => gpus,
        Err(problem) => {
            problems.push(problem);
            Vec::new()
        }
    };
    if let Some(number) = number {
        if !gpus.is_empty() && number >= gpus.len() {
            problems.push(format!("there is no cuda:{number}; the last is cuda:{}", gpus.len() - 1));
        }
        gpus.retain(|gpu| gpu.number == number);
    }
    problems.extend(gpus.iter().filter_map(Gpu::unsupported_reason));
    gpus.retain(|gpu| gpu.unsupported_reason().is_none());
    gpus.sort_by_cached_key(|gpu| Reverse(gpu.free_memory().unwrap_or(Bytes::ZERO)));

    // The libraries may suit one compute capability and not another.
    let mut has_libraries = BTreeMap::new();
    for gpu in &gpus {
        if let Entry::Vacant(entry) = has_libraries.entry(gpu.capability) {
            let libraries = inspect(&Device::Cpu, Inspection::Libraries(Some(gpu.capability))).await?;
            let missing = libraries.into_iter().find(|library| library.status != Status::Ok);
            entry.insert(missing.is_none());
            if let Some(missing) = missing
                && !problems.iter().any(|problem| problem.ends_with(&missing.detail))
            {
                problems.push(format!("{gpu} cannot be used: {}", missing.detail));
            }
        }
    }
    gpus.retain(|gpu| has_libraries.get(&gpu.capability) == Some(&true));
    Ok(gpus)
}
