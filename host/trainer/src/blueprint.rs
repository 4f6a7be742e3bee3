use fthost_backend::{DType, Quantization};
use fthost_config::{Bits, DataSettings, LoraSettings, LoraTargets, ModelSettings, Precision, Settings, Stage};
use fthost_data::{Encoder, ReadingCost, Tokenizer};
use fthost_files::{Files, Folder};
use fthost_model::{
    Adapter, BaseModel, Checkpoint, Decoder, DecoderConfig, LoraSpec, SavedAdapter, Start, Storage, Targets,
};
use fthost_protocol::{Bytes, Error, Result};

use crate::output::manifest;

const DEFAULT_RANK: usize = 8;

/// All that is known of a run's model before any weight is read.
pub struct Blueprint {
    pub folder: Folder,
    pub model: BaseModel,
    /// Why the model has no checkpoint. It can be planned all the same.
    pub missing_weights: Option<Error>,
    pub adapter: Option<SavedAdapter>,
    pub tokenizer_bytes: Bytes,
    /// What its datasets take to read, besides the usual allowance.
    pub reading: ReadingCost,
}

impl Blueprint {
    pub fn read(files: &Files, folder: Folder, settings: &Settings) -> Result<Self> {
        let config = DecoderConfig::read(&folder)?;
        let (checkpoint, missing_weights) = match Checkpoint::of_model(&folder) {
            Err(error) if error.is_not_found() => (None, Some(error)),
            opened => (Some(opened?), None),
        };
        let open_adapter = |path: &std::path::Path| {
            let folder = files.folder(path)?;
            manifest::read(&folder)?;
            if settings.is_trainer { SavedAdapter::snapshot(&folder) } else { SavedAdapter::open(&folder) }
        };
        let of_key = |error: Error| error.at("adapter_name_or_path");
        let adapter = settings.model.adapter.as_deref().map(open_adapter).transpose().map_err(of_key)?;
        let merged =
            settings.model.merged.iter().map(|path| open_adapter(path)).collect::<Result<_>>().map_err(of_key)?;
        let (tokenizer_bytes, mut model) =
            (Tokenizer::allowance(&folder, config.vocab_size())?, BaseModel { config, checkpoint, merged: Vec::new() });
        model.merge(merged)?;
        Ok(Self { tokenizer_bytes, reading: ReadingCost::default(), adapter, model, missing_weights, folder })
    }

    /// An adapter that is trained further keeps its own settings. A model that is not trained gets no new one.
    pub(crate) fn lora(&self, settings: &Settings) -> (LoraSpec, Start<'_>) {
        if let Some(saved) = &self.adapter {
            return (saved.spec.clone(), Start::Saved(saved));
        }
        let LoraSettings { rank, alpha, dropout, ref targets, rank_stabilized } = settings.lora;
        let rank = rank.unwrap_or(DEFAULT_RANK);
        let targets = match targets {
            _ if !settings.trains() => Targets::Named(Vec::new()),
            None | Some(LoraTargets::All) => Targets::All,
            Some(LoraTargets::Named(names)) => Targets::Named(names.clone()),
        };
        let (alpha, dropout) = (alpha.unwrap_or(2.0 * rank as f64), dropout.unwrap_or(0.0));
        (LoraSpec { rank, alpha, dropout, rank_stabilized, targets }, Start::Seed(settings.train.seed))
    }

    /// It reads weights, so it is no part of planning.
    pub(crate) fn check_adapter(&self, attached: &Adapter) -> Result<()> {
        self.adapter.iter().try_for_each(|saved| saved.check_extras(attached, &self.model))
    }

    pub(crate) fn encoder(&self, settings: &DataSettings) -> Result<Encoder> {
        Encoder::new(Tokenizer::load(&self.folder, &self.model.config.model_type)?.into(), settings)
    }

    /// Warns of a base model under a chat template, whose markers no LoRA on the layers can give a meaning.
    pub(crate) fn untrained_markers(&self, encoder: &Encoder, settings: &DataSettings) -> Result<Option<String>> {
        let mut markers = if settings.stage == Stage::Sft { encoder.framing()? } else { Vec::new() };
        markers.retain(|id| encoder.tokenizer().is_marker(*id));
        markers.sort_unstable();
        markers.dedup();
        let names: Vec<_> =
            self.model.untrained(&markers)?.into_iter().filter_map(|id| encoder.tokenizer().spelling(id)).collect();
        Ok((!names.is_empty()).then(|| {
            format!(
                "the embeddings of {} look untrained, as in a base model, so it may never learn to stop; take its \
                 instruct model, or a template of plain text such as `template: default`",
                names.join(", ")
            )
        }))
    }

    /// Says that some tensors were not loaded, if any were not.
    pub(crate) fn unused(&self, decoder: &Decoder) -> Option<String> {
        let (first, count) = (decoder.unused_tensors.first()?, decoder.unused_tensors.len());
        Some(format!("{}: config.json has no place for {count} of the tensors, such as {first}", self.folder))
    }

    /// Says which of the config's LoRA keys the saved adapter overrules, if any.
    pub(crate) fn overruled(&self, lora: &LoraSettings, attached: &Adapter) -> Option<String> {
        let saved = &self.adapter.as_ref()?.spec;
        let same_targets = |asked: &LoraTargets| match (asked, &saved.targets) {
            (LoraTargets::Named(asked), Targets::Named(own)) => {
                asked.iter().all(|name| own.contains(name)) && own.iter().all(|name| asked.contains(name))
            }
            (LoraTargets::All, _) => attached.targets_all,
            _ => false,
        };
        let differs = [
            ("lora_rank", lora.rank.is_some_and(|rank| rank != saved.rank)),
            ("lora_alpha", lora.alpha.is_some_and(|alpha| alpha != saved.alpha)),
            ("lora_dropout", lora.dropout.is_some_and(|dropout| dropout != saved.dropout)),
            ("lora_target", lora.targets.as_ref().is_some_and(|asked| !same_targets(asked))),
            ("use_rslora", lora.rank_stabilized && !saved.rank_stabilized),
        ];
        let keys: Vec<_> = differs.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect();
        (!keys.is_empty())
            .then(|| format!("{} ignored: an adapter that is trained further keeps its own", keys.join(", ")))
    }
}

pub(crate) fn storage(model: &ModelSettings) -> Storage {
    let activations = match model.precision {
        Precision::F32 => DType::F32,
        Precision::Bf16 => DType::Bf16,
    };
    let quantization = model.bits.map(|bits| match bits {
        Bits::Eight => Quantization::Int8,
        Bits::Four if model.double_quantization => Quantization::Nf4Double,
        Bits::Four => Quantization::Nf4,
    });
    Storage { activations, quantization, offload: model.offload }
}
