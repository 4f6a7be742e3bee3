//! Changes to a config that would make it fit, each planned for real.

use std::ops::Range;

use fthost_config::{Bits, Precision, Settings};
use fthost_types::{Advice, AvailableMemory, Offer, Offload, Result};

const SHORTEST_USEFUL_ROW: usize = 16;

/// A config with some changes made to it.
#[derive(Clone)]
struct Changed {
    settings: Settings,
    changes: Vec<String>,
}

impl Changed {
    fn and(&self, change: String, apply: impl FnOnce(&mut Settings)) -> Self {
        let mut next = self.clone();
        apply(&mut next.settings);
        next.changes.push(change);
        next
    }

    fn bf16(&self) -> Option<Self> {
        (self.settings.model.precision == Precision::F32)
            .then(|| self.and("bf16=true".to_owned(), |settings| settings.model.precision = Precision::Bf16))
    }

    fn offload(&self, offload: Offload) -> Option<Self> {
        let change = format!("offload={}", if offload == Offload::All { "all" } else { "activations" });
        (self.settings.model.offload < offload).then(|| self.and(change, |settings| settings.model.offload = offload))
    }

    fn bits(&self, bits: Bits) -> Option<Self> {
        (self.settings.model.bits.is_none_or(|now| now as u8 > bits as u8))
            .then(|| self.and(format!("quantization_bit={}", bits as u8), |settings| settings.model.bits = Some(bits)))
    }
}

/// `rank` is that of a new adapter, and `leanest` plans a config.
pub fn advise(
    settings: &Settings,
    rank: Option<usize>,
    room: AvailableMemory,
    leanest: impl Fn(&Settings) -> Result<Offer>,
) -> Result<Vec<Advice>> {
    let fitting = |changed: &Changed| {
        let offer = leanest(&changed.settings)?;
        Ok(room.holds(&offer).then(|| Advice::new(changed.changes.join(" "), &offer)))
    };
    let longest = |base: &Changed| {
        largest(SHORTEST_USEFUL_ROW..settings.data.cutoff_len, |len| {
            fitting(&base.and(format!("cutoff_len={len}"), |settings| settings.data.cutoff_len = len))
        })
    };
    let now = Changed { settings: settings.clone(), changes: Vec::new() };
    let mut advice = vec![longest(&now)?];
    let offloading = [Offload::Activations, Offload::All].map(|offload| now.offload(offload));
    for changed in [now.bf16(), now.bits(Bits::Eight), now.bits(Bits::Four)].iter().chain(&offloading).flatten() {
        advice.push(fitting(changed)?);
    }
    advice.push(largest(1..rank.unwrap_or(0), |rank| {
        fitting(&now.and(format!("lora_rank={rank}"), |settings| settings.lora.rank = Some(rank)))
    })?);

    if advice.iter().all(Option::is_none) {
        let halved = now.bf16().unwrap_or(now);
        let smallest = halved.bits(Bits::Four).unwrap_or(halved);
        for changed in smallest.offload(Offload::All).iter().chain([&smallest]) {
            advice.push(fitting(changed)?.map_or_else(|| longest(changed), |found| Ok(Some(found)))?);
        }
    }
    Ok(advice.into_iter().flatten().collect())
}

/// What `attempt` gives for the largest value at which it gives anything.
fn largest<T>(mut values: Range<usize>, attempt: impl Fn(usize) -> Result<Option<T>>) -> Result<Option<T>> {
    let mut best = None;
    while !values.is_empty() {
        let middle = values.start.midpoint(values.end - 1);
        match attempt(middle)? {
            Some(found) => (best, values.start) = (Some(found), middle + 1),
            None => values.end = middle,
        }
    }
    Ok(best)
}
