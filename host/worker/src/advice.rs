//! Finds changes to a config that would make it fit. Each change is planned for real.

use std::ops::Range;

use fthost_config::{Precision, QuantizationBits, RefModelSettings, Settings};
use fthost_types::{Advice, AvailableMemory, Offer, Offload, Result};

/// A shorter `cutoff_len` than this is never advised.
const SHORTEST_USEFUL_ROW: usize = 16;

/// A config with some changes made to it. Each method below returns `None` if its change would save nothing.
#[derive(Clone)]
struct Variant {
    settings: Settings,
    /// The changes as they are typed on the command line.
    changes: Vec<String>,
}

impl Variant {
    fn with(&self, change: String, apply: impl FnOnce(&mut Settings)) -> Self {
        let mut variant = self.clone();
        apply(&mut variant.settings);
        variant.changes.push(change);
        variant
    }

    fn with_bf16(&self) -> Option<Self> {
        let saves = self.settings.model.precision == Precision::F32;
        saves.then(|| self.with("bf16=true".to_owned(), |settings| settings.model.precision = Precision::Bf16))
    }

    fn with_offload(&self, offload: Offload) -> Option<Self> {
        let saves = self.settings.model.offload < offload;
        let change = format!("offload={}", if offload == Offload::All { "all" } else { "activations" });
        saves.then(|| self.with(change, |settings| settings.model.offload = offload))
    }

    fn with_quantization(&self, bits: QuantizationBits) -> Option<Self> {
        let saves = self.settings.model.bits.is_none_or(|now| now as u8 > bits as u8);
        let change = format!("quantization_bit={}", bits as u8);
        saves.then(|| self.with(change, |settings| settings.model.bits = Some(bits)))
    }

    fn with_ref_model_quantization(&self, bits: QuantizationBits) -> Option<Self> {
        let ref_model = self.settings.preference.ref_model.clone()?;
        let saves = ref_model.bits.is_none_or(|now| now as u8 > bits as u8);
        let quantized = RefModelSettings { bits: Some(bits), ..ref_model };
        let change = format!("ref_model_quantization_bit={}", bits as u8);
        saves.then(|| self.with(change, |settings| settings.preference.ref_model = Some(quantized)))
    }
}

/// `lora_rank` is the rank of a new adapter, if the config makes one. `is_quantized` says whether the checkpoint is
/// quantized already, which `quantization_bit` cannot change. `leanest_of` returns a config's leanest plan.
pub fn advise(
    settings: &Settings,
    lora_rank: Option<usize>,
    is_quantized: bool,
    available: AvailableMemory,
    leanest_of: impl Fn(&Settings) -> Result<Offer>,
) -> Result<Vec<Advice>> {
    let if_offer_fits = |variant: &Variant, offer: &Offer| {
        available.holds(offer).then(|| Advice::new(variant.changes.join(" "), offer))
    };
    let if_it_fits = |variant: &Variant| Ok(if_offer_fits(variant, &leanest_of(&variant.settings)?));
    let with_longest_fitting_rows = |variant: &Variant| {
        bisect(SHORTEST_USEFUL_ROW..settings.data.cutoff_len, |len| {
            if_it_fits(&variant.with(format!("cutoff_len={len}"), |settings| settings.data.cutoff_len = len))
        })
    };

    let with_quantization = |variant: &Variant, bits| variant.with_quantization(bits).filter(|_| !is_quantized);

    let unchanged = Variant { settings: settings.clone(), changes: Vec::new() };
    let mut advice = Vec::from_iter(with_longest_fitting_rows(&unchanged)?);
    let single_changes = [
        unchanged.with_bf16(),
        with_quantization(&unchanged, QuantizationBits::Eight),
        with_quantization(&unchanged, QuantizationBits::Four),
        unchanged.with_ref_model_quantization(QuantizationBits::Eight),
        unchanged.with_ref_model_quantization(QuantizationBits::Four),
        unchanged.with_offload(Offload::Activations),
        unchanged.with_offload(Offload::All),
    ];
    for variant in single_changes.iter().flatten() {
        advice.extend(if_it_fits(variant)?);
    }
    advice.extend(bisect(1..lora_rank.unwrap_or(0), |rank| {
        if_it_fits(&unchanged.with(format!("lora_rank={rank}"), |settings| settings.lora.rank = Some(rank)))
    })?);
    let new_tokens = if settings.evaluation.generates { settings.chat.max_new_tokens } else { 0 };
    advice.extend(bisect(1..new_tokens, |count| {
        if_it_fits(&unchanged.with(format!("max_new_tokens={count}"), |settings| settings.chat.max_new_tokens = count))
    })?);
    if !advice.is_empty() {
        return Ok(advice);
    }

    // No single change is enough, so changes are combined, with and without offloading.
    let in_bf16 = unchanged.with_bf16().unwrap_or(unchanged);
    let in_4_bits = with_quantization(&in_bf16, QuantizationBits::Four).unwrap_or(in_bf16);
    let in_4_bits = in_4_bits.with_ref_model_quantization(QuantizationBits::Four).unwrap_or(in_4_bits);
    let offer_in_4_bits = leanest_of(&in_4_bits.settings)?;
    let mut combinations = Vec::new();
    if let Some(offloaded) = in_4_bits.with_offload(Offload::All) {
        let offer = leanest_of(&offloaded.settings)?;
        // Offloading to a tmpfs saves no memory.
        if offer.bytes < offer_in_4_bits.bytes {
            combinations.push((offloaded, offer));
        }
    }
    combinations.push((in_4_bits, offer_in_4_bits));
    for (variant, offer) in &combinations {
        match if_offer_fits(variant, offer) {
            Some(found) => advice.push(found),
            None => advice.extend(with_longest_fitting_rows(variant)?),
        }
    }
    Ok(advice)
}

/// Finds the largest of `values` for which `attempt` succeeds, and returns that attempt's result.
fn bisect<T>(mut values: Range<usize>, attempt: impl Fn(usize) -> Result<Option<T>>) -> Result<Option<T>> {
    let mut best = None;
    while !values.is_empty() {
        let middle = values.start.midpoint(values.end - 1);
        if let Some(found) = attempt(middle)? {
            best = Some(found);
            values.start = middle + 1;
        } else {
            values.end = middle;
        }
    }
    Ok(best)
}
