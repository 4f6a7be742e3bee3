//! The keys for the base model, its precision and quantization, and its LoRA adapters.

use std::path::PathBuf;

use fthost_types::{Error, Offload, Reason, Result};

use crate::fields::Fields;

const MAX_LORA_RANK: i64 = 4096;

/// The floating-point format of the frozen weights and the activations. The adapter and the optimizer state are always
/// f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Everything is stored and computed in f32.
    F32,
    /// Matrix products multiply in bf16 and accumulate in f32, and activations are stored in bf16.
    Bf16,
}

/// The number of bits in each quantized frozen weight (`quantization_bit`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuantizationBits {
    Four = 4,
    Eight = 8,
}

/// The kinds of RoPE scaling that the key `rope_scaling` can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeScalingKind {
    Linear,
    Llama3,
    Yarn,
}

/// A request to extend the model's context (`rope_scaling`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopeScalingRequest {
    pub kind: RopeScalingKind,
    /// The length that the context must reach, which is `cutoff_len`. A chat or an export may have none.
    pub target_len: Option<usize>,
}

/// Which model and adapters to load, and how the frozen weights are stored.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSettings {
    /// The base model's folder, or its `owner/name` on the hub (`model_name_or_path`, required).
    pub name_or_path: String,
    /// The branch, tag or commit of a hub model (`model_revision`). `None` means `main`.
    pub revision: Option<String>,
    /// The adapter to train further, which is the last one in `adapter_name_or_path`. It is `None` if that key is
    /// absent, or if `creates_adapter` is set.
    pub adapter: Option<PathBuf>,
    /// Whether all named adapters are merged, and a new one is trained (`create_new_adapter`).
    pub creates_adapter: bool,
    /// The adapters to merge into the frozen weights, in order. They are those in `adapter_name_or_path`, except for
    /// `adapter`.
    pub merged: Vec<PathBuf>,
    /// The precision of the computation. Each of the keys `bf16`, `fp16` and `pure_bf16` selects bf16, and the default
    /// is f32.
    pub precision: Precision,
    /// The quantization of the frozen weights, as in QLoRA (`quantization_bit`). `None` leaves them unquantized.
    pub bits: Option<QuantizationBits>,
    /// Whether the scales of 4-bit weights are quantized too (`double_quantization`, default true). It has no effect at
    /// any other width.
    pub double_quantization: bool,
    /// What is moved out of the device's memory (`offload`, or `use_unsloth_gc` for activations).
    pub offload: Offload,
    /// The extension of the context (`rope_scaling`). `None` leaves RoPE as the model's `config.json` has it.
    pub rope_scaling: Option<RopeScalingRequest>,
}

/// The modules that get a LoRA adapter (`lora_target`).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoraTargets {
    /// Every linear layer except the output head, `lm_head`.
    All,
    /// The modules with these names, such as `q_proj`. The names may include `all`, and `experts` for routed experts.
    Named(Vec<String>),
}

/// The LoRA keys, as the config gives them.
///
/// An adapter that is trained further has settings of its own, so an absent key is `None` here. The defaults below
/// apply later, and only to a new adapter.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraSettings {
    /// The rank r of the matrices A and B (`lora_rank`, default 8).
    pub rank: Option<usize>,
    /// The α in the update's scale α / r (`lora_alpha`, default twice the rank).
    pub alpha: Option<f64>,
    /// The probability of dropping each input of the adapter (`lora_dropout`, default 0).
    pub dropout: Option<f64>,
    /// The modules that get an adapter (`lora_target`, default `all`).
    pub targets: Option<LoraTargets>,
    /// Whether the scale is α / √r instead, as in rsLoRA (`use_rslora`).
    pub rank_stabilized: bool,
    /// Whether each output's magnitude is trained apart from its direction, as in DoRA (`use_dora`).
    pub use_dora: bool,
    /// Whether a multimodal model's vision tower gets no adapter (`freeze_vision_tower`, default true).
    pub freeze_vision_tower: bool,
    /// Whether a multimodal model's projector gets no adapter (`freeze_multi_modal_projector`, default true).
    pub freeze_projector: bool,
}

impl ModelSettings {
    pub(super) fn read(fields: &mut Fields, cutoff_len: usize, notices: &mut Vec<String>) -> Result<Self> {
        let rope_scaling = read_rope_scaling(fields, cutoff_len)?;
        let Some(name_or_path) = fields.name("model_name_or_path")? else {
            let message = "model_name_or_path is missing; name a folder or a hub model";
            return Err(Error::invalid(Reason::MissingKey, message));
        };
        let adapter_names = fields.names("adapter_name_or_path")?.unwrap_or_default();
        let creates_adapter = fields.flag("create_new_adapter")?;
        let mut merged: Vec<_> = adapter_names.into_iter().map(PathBuf::from).collect();
        let adapter = if creates_adapter { None } else { merged.pop() };

        let precision = read_precision(fields, notices)?;
        let bits = read_quantization(fields)?;
        let revision = fields.name("model_revision")?;
        let double_quantization = fields.switch("double_quantization")?.unwrap_or(true);
        let offload = read_offload(fields, notices)?;
        Ok(Self {
            name_or_path,
            revision,
            adapter,
            creates_adapter,
            merged,
            precision,
            bits,
            double_quantization,
            offload,
            rope_scaling,
        })
    }

    /// Makes `rope_scaling` independent of `cutoff_len`, as it is in LLaMA-Factory's inference.
    pub fn forget_rope_target_len(&mut self) {
        if let Some(request) = &mut self.rope_scaling {
            request.target_len = None;
        }
    }
}

/// LLaMA-Factory also has `dynamic`, which is refused: its frequencies depend on what was computed before.
fn read_rope_scaling(fields: &mut Fields, cutoff_len: usize) -> Result<Option<RopeScalingRequest>> {
    let choices =
        [("yarn", RopeScalingKind::Yarn), ("linear", RopeScalingKind::Linear), ("llama3", RopeScalingKind::Llama3)];
    let kind = fields.choice("rope_scaling", &choices)?;
    Ok(kind.map(|kind| RopeScalingRequest { kind, target_len: Some(cutoff_len) }))
}

fn read_precision(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Precision> {
    let bf16 = fields.flag("bf16")?;
    let fp16 = fields.flag("fp16")?;
    let pure_bf16 = fields.flag("pure_bf16")?;
    if fp16 {
        notices.push("fp16 selects bf16, which needs no loss scaling".to_owned());
    }
    Ok(if bf16 || fp16 || pure_bf16 { Precision::Bf16 } else { Precision::F32 })
}

/// Reads `quantization_bit`, and refuses a method or a type of quantization that would apply and is not supported.
fn read_quantization(fields: &mut Fields) -> Result<Option<QuantizationBits>> {
    let unsupported = |key: &str, found: &str, supported: &str| {
        Error::unsupported(format!("{key}: {found:?} is not supported; {supported} is"))
    };

    let choices = [("4", Some(QuantizationBits::Four)), ("8", Some(QuantizationBits::Eight)), ("none", None)];
    let bits = fields.choice("quantization_bit", &choices)?.flatten();
    if let Some(method) = fields.text("quantization_method")?
        && bits.is_some()
        && !matches!(method.as_str(), "bnb" | "bitsandbytes")
    {
        return Err(unsupported("quantization_method", &method, "bnb"));
    }
    if let Some(format) = fields.text("quantization_type")?
        && bits == Some(QuantizationBits::Four)
        && format != "nf4"
    {
        return Err(unsupported("quantization_type", &format, "nf4"));
    }
    Ok(bits)
}

/// Reads `offload`. Its default follows `use_unsloth_gc`, which is LLaMA-Factory's key for offloading activations.
fn read_offload(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Offload> {
    let default = if fields.flag("use_unsloth_gc")? { Offload::Activations } else { Offload::None };
    let choices = [("none", Offload::None), ("activations", Offload::Activations), ("all", Offload::All)];
    let offload = fields.choice("offload", &choices)?.unwrap_or(default);
    if offload < default {
        notices.push("use_unsloth_gc ignored: offload is none".to_owned());
    }
    Ok(offload)
}

impl LoraSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        // PEFT calls the same set `all-linear`.
        let targets = |names: Vec<String>| {
            if names == ["all"] || names == ["all-linear"] { LoraTargets::All } else { LoraTargets::Named(names) }
        };
        Ok(Self {
            rank: fields.whole("lora_rank", 1..=MAX_LORA_RANK)?,
            alpha: fields.positive("lora_alpha")?,
            dropout: fields.fraction("lora_dropout")?,
            targets: fields.names("lora_target")?.map(targets),
            rank_stabilized: fields.flag("use_rslora")?,
            use_dora: fields.flag("use_dora")?,
            freeze_vision_tower: fields.switch("freeze_vision_tower")?.unwrap_or(true),
            freeze_projector: fields.switch("freeze_multi_modal_projector")?.unwrap_or(true),
        })
    }
}
