use std::fmt;
use std::path::Path;
use std::str::FromStr;

use fthost_protocol::{Inspection, Status};
use fthost_types::{Bytes, DeviceKind, Error, Reason, Result};

use crate::{Card, host_memory, inspect, visible_cards};

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The usable card with the most free memory, or else the CPU.
    Auto,
    Cpu,
    /// That card, or the usable one with the most free memory.
    Cuda(Option<usize>),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::Auto),
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(None)),
            (_, Some(Ok(number))) => Ok(Self::Cuda(Some(number))),
            _ => Err("expected one of auto, cpu, cuda and cuda:N"),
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

#[derive(Clone)]
pub enum Device {
    Cpu,
    Card(Card),
    /// A card that need not exist, for planning.
    AnyCard,
}

impl Device {
    /// The devices that a choice grants, the best first, and a line that says which that is and what was
    /// passed over, if there was a choice.
    pub async fn choose(choice: DeviceChoice) -> Result<(Vec<Self>, Option<String>)> {
        let number = match choice {
            DeviceChoice::Cpu => return Ok((vec![Self::Cpu], None)),
            DeviceChoice::Auto => None,
            DeviceChoice::Cuda(number) => number,
        };
        let mut objections = Vec::new();
        let cards = usable_gpus(number, &mut objections).await?;
        let reasons = objections.join("; ");
        let line =
            |taken: String| Some(format!("device: {taken}{}{reasons}", if reasons.is_empty() { "" } else { "; " }));
        let all =
            cards.iter().cloned().map(Self::Card).chain((choice == DeviceChoice::Auto).then_some(Self::Cpu)).collect();
        match cards.first() {
            Some(best) => Ok((all, line(best.to_string()).filter(|_| number.is_none()))),
            None if choice == DeviceChoice::Auto => Ok((all, line("cpu".to_owned()))),
            None => {
                Err(Error::invalid(Reason::NoDevice, format!("--device cuda: {reasons}; `fthost doctor` says more")))
            }
        }
    }

    pub fn kind(&self) -> DeviceKind {
        if matches!(self, Self::Cpu) { DeviceKind::Cpu } else { DeviceKind::Cuda }
    }

    pub(crate) fn free_memory(&self) -> Result<Bytes> {
        match self {
            Self::Cpu => host_memory::free_memory(),
            Self::Card(card) => Ok(card.memory()?[0]),
            Self::AnyCard => Ok(Bytes::ZERO),
        }
    }

    pub(crate) fn node(&self) -> Option<&Path> {
        if let Self::Card(card) = self { card.node.as_deref() } else { None }
    }
}

/// The one with the most free memory first.
async fn usable_gpus(number: Option<usize>, objections: &mut Vec<String>) -> Result<Vec<Card>> {
    let mut cards = visible_cards().unwrap_or_else(|why| {
        objections.push(why);
        Vec::new()
    });
    if let Some(number) = number.filter(|number| !cards.is_empty() && *number >= cards.len()) {
        objections.push(format!("there is no cuda:{number}; the last is cuda:{}", cards.len() - 1));
    }
    cards.retain(|card| number.is_none_or(|number| number == card.number));
    objections.extend(cards.iter().filter_map(Card::objection));

    cards.retain(|card| card.objection().is_none());
    cards.sort_by_cached_key(|card| std::cmp::Reverse(card.memory().map_or(Bytes::ZERO, |[free, _]| free)));
    let Some(best) = cards.first() else { return Ok(cards) };
    let libraries = inspect(&Device::Cpu, Inspection::Libraries).await?;
    let missing = libraries.into_iter().find(|library| library.status != Status::Ok);
    objections.extend(missing.iter().map(|library| format!("{best} cannot be used: {}", library.detail)));
    Ok(if missing.is_none() { cards } else { Vec::new() })
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Card(card) => write!(f, "cuda:{}", card.number),
            Self::AnyCard => f.write_str("cuda"),
        }
    }
}
