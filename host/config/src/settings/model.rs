use std::path::PathBuf;

use fthost_types::{Error, Offload, Reason, Result};

use crate::fields::Fields;

const MAX_LORA_RANK: i64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    /// bf16 products with f32 sums, and activations stored in bf16.
    Bf16,
}

/// `quantization_bit`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    Four = 4,
    Eight = 8,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelSettings {
    pub name_or_path: String,
    pub revision: Option<String>,
    /// An adapter to train further.
    pub adapter: Option<PathBuf>,
    /// `create_new_adapter`
    pub creates_adapter: bool,
    /// Adapters that become part of the model.
    pub merged: Vec<PathBuf>,
    pub precision: Precision,
    pub bits: Option<Bits>,
    /// It matters only in four bits.
    pub double_quantization: bool,
    pub offload: Offload,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoraTargets {
    /// Every linear layer but `lm_head`.
    All,
    Named(Vec<String>),
}

/// What the config says of LoRA. An adapter that is trained further has settings of its own,
/// so absent keys stay absent here.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraSettings {
    pub rank: Option<usize>,
    pub alpha: Option<f64>,
    pub dropout: Option<f64>,
    pub targets: Option<LoraTargets>,
    pub rank_stabilized: bool,
}

impl ModelSettings {
    pub(super) fn read(fields: &mut Fields, notices: &mut Vec<String>) -> Result<Self> {
        let missing =
            || Error::invalid(Reason::MissingKey, "model_name_or_path is missing; name a folder or a hub model");
        let name_or_path = fields.name("model_name_or_path")?.ok_or_else(missing)?;
        let mut merged = Vec::from_iter(fields.names("adapter_name_or_path")?.into_iter().flatten().map(PathBuf::from));
        let is_new = fields.flag("create_new_adapter")?;
        let adapter = merged.pop_if(|_| !is_new);
        let [bf16, fp16, pure_bf16] = [fields.flag("bf16")?, fields.flag("fp16")?, fields.flag("pure_bf16")?];
        if fp16 {
            notices.push("fp16 selects bf16, which needs no loss scaling".to_owned());
        }
        let precision = if bf16 || fp16 || pure_bf16 { Precision::Bf16 } else { Precision::F32 };
        let bits = fields
            .choice("quantization_bit", &[("4", Some(Bits::Four)), ("8", Some(Bits::Eight)), ("none", None)])?
            .flatten();
        for (key, supported, matters) in [
            ("quantization_method", &["bnb", "bitsandbytes"][..], bits.is_some()),
            ("quantization_type", &["nf4"], bits == Some(Bits::Four)),
        ] {
            if let Some(other) = fields.text(key)?.filter(|found| matters && !supported.contains(&found.as_str())) {
                return Err(Error::unsupported(format!("{key}: {other:?} is not supported; {} is", supported[0])));
            }
        }
        let revision = fields.name("model_revision")?;
        let double_quantization = fields.switch("double_quantization")?;
        let ways = [("none", Offload::None), ("activations", Offload::Activations), ("all", Offload::All)];
        let implied = if fields.flag("use_unsloth_gc")? { Offload::Activations } else { Offload::None };
        let offload = fields.choice("offload", &ways)?.unwrap_or(implied);
        if offload < implied {
            notices.push("use_unsloth_gc ignored: offload is none".to_owned());
        }
        Ok(Self {
            offload,
            name_or_path,
            revision,
            adapter,
            creates_adapter: is_new,
            merged,
            precision,
            bits,
            double_quantization: double_quantization != Some(false),
        })
    }
}

impl LoraSettings {
    pub(super) fn read(fields: &mut Fields) -> Result<Self> {
        let targets = |names: Vec<String>| if names == ["all"] { LoraTargets::All } else { LoraTargets::Named(names) };
        Ok(Self {
            rank: fields.whole("lora_rank", 1..=MAX_LORA_RANK)?,
            alpha: fields.positive("lora_alpha")?,
            dropout: fields.fraction("lora_dropout")?,
            targets: fields.names("lora_target")?.map(targets),
            rank_stabilized: fields.flag("use_rslora")?,
        })
    }
}
