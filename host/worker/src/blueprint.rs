use std::collections::BTreeMap;
use std::path::Path;

use fthost_backend::{DType, Quantization};
use fthost_config::{Bits, DataSettings, LoraSettings, LoraTargets, ModelSettings, Precision, Settings, Stage};
use fthost_data::{Encoder, ReadingCost, Tokenizer};
use fthost_files::Folder;
use fthost_model::{
    ADAPTER_CONFIG, Adapter, BaseModel, LoraSpec, Model, ModelSpec, SavedAdapter, Start, Storage, Targets, TensorFiles,
};
use fthost_types::{Bytes, Error, Result};

use crate::adapter_origin::AdapterOrigin;
use crate::link::Outbox;
use crate::output::manifest;

const DEFAULT_RANK: usize = 8;

/// All that is known of a run's model before any weight is read.
pub struct ModelFiles {
    pub folder: Folder,
    pub model: BaseModel,
    /// Why the model has no checkpoint. It can be planned all the same.
    pub missing_weights: Option<Error>,
    pub adapter: Option<SavedAdapter>,
    pub(crate) origin: AdapterOrigin,
    pub tokenizer_bytes: Bytes,
    /// What its datasets take to read, besides the usual allowance.
    pub reading: ReadingCost,
}

impl ModelFiles {
    /// `find_adapter` gives the folder of each entry of `adapter_name_or_path`.
    pub fn read(find_adapter: impl Fn(&Path) -> Result<Folder>, folder: Folder, settings: &Settings) -> Result<Self> {
        let config = ModelSpec::read(&folder)?;
        let (checkpoint, missing_weights) = match TensorFiles::of_model(&folder) {
            Err(error) if error.is_not_found() => (None, Some(error)),
            opened => (Some(opened?), None),
        };
        let open_adapter = |path: &Path| {
            let folder = find_adapter(path)?;
            manifest::read(&folder)?;
            if settings.is_trainer { SavedAdapter::snapshot(&folder) } else { SavedAdapter::open(&folder) }
        };
        let of_key = |error: Error| error.at("adapter_name_or_path");
        let adapter = settings.model.adapter.as_deref().map(open_adapter).transpose().map_err(of_key)?;
        let merged =
            settings.model.merged.iter().map(|path| open_adapter(path)).collect::<Result<_>>().map_err(of_key)?;
        let origin = AdapterOrigin::of_job(&find_adapter, &folder, settings)?;
        let tokenizer_bytes = Tokenizer::allowance(&origin.tokenizer_folder, config.vocab_size())?;
        let mut model = BaseModel::new(config, checkpoint)?;
        model.merge(merged)?;
        Ok(Self { tokenizer_bytes, reading: ReadingCost::default(), adapter, model, missing_weights, folder, origin })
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
            None => Targets::All,
            Some(asked) => as_targets(asked),
        };
        let spec = LoraSpec {
            rank,
            alpha: alpha.unwrap_or(2.0 * rank as f64),
            rank_pattern: BTreeMap::new(),
            alpha_pattern: BTreeMap::new(),
            dropout: dropout.unwrap_or(0.0),
            rank_stabilized,
            targets,
        };
        (spec, Start::Seed(settings.train.seed))
    }

    /// It reads weights, so it is no part of planning.
    pub(crate) fn check_adapter(&self, attached: &Adapter) -> Result<()> {
        self.adapter.iter().try_for_each(|saved| saved.check_extras(attached, &self.model))
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::load(&self.origin.tokenizer_folder, &self.model.config.model_type)
    }

    pub(crate) fn encoder(&self, settings: &DataSettings, outbox: &Outbox) -> Result<Encoder> {
        Encoder::new(self.tokenizer()?.into(), &self.origin.data_settings(settings, Some(&self.model), outbox))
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

    /// Says what of the model's folder was not loaded, or was loaded otherwise than `config.json` says.
    pub(crate) fn unused(&self, decoder: &Model) -> Vec<String> {
        let folder = &self.folder;
        let mut notices = Vec::new();
        if let Some(first) = decoder.unused_tensors.first() {
            let count = decoder.unused_tensors.len();
            notices.push(format!("{folder}: config.json has no place for {count} of the tensors, such as {first}"));
        }
        if self.model.has_own_head {
            notices.push(format!(
                "{folder}: tie_word_embeddings ignored: the weights have a head that differs from the embeddings, \
                 so both are loaded, as in transformers"
            ));
        }
        if folder.open(ADAPTER_CONFIG).is_ok() {
            notices.push(format!(
                "{folder}: holds an adapter beside the model, which is applied only if adapter_name_or_path names it"
            ));
        }
        notices
    }

    /// What the user must be told of the config, now that the model and the adapter are known.
    pub(crate) fn notices(&self, settings: &Settings, attached: &Adapter) -> Vec<String> {
        let mut notices = Vec::from_iter(self.overruled(&settings.lora, attached));
        notices.extend(self.model.config.context_warning(settings.data.cutoff_len));
        if settings.trains() && self.adapter.as_ref().is_some_and(|saved| saved.freezes_b) {
            notices.push("the adapter is trained further as plain LoRA, though MiCA freezes its B matrices".to_owned());
        }
        notices
    }

    /// Says which of the config's LoRA keys the saved adapter overrules, if any.
    pub(crate) fn overruled(&self, lora: &LoraSettings, attached: &Adapter) -> Option<String> {
        let saved = &self.adapter.as_ref()?.spec;
        let differs = [
            ("lora_rank", lora.rank.is_some_and(|rank| rank != saved.rank || !saved.rank_pattern.is_empty())),
            ("lora_alpha", lora.alpha.is_some_and(|alpha| alpha != saved.alpha || !saved.alpha_pattern.is_empty())),
            ("lora_dropout", lora.dropout.is_some_and(|dropout| dropout != saved.dropout)),
            ("lora_target", lora.targets.as_ref().is_some_and(|asked| !attached.has_targets(&as_targets(asked)))),
            ("use_rslora", lora.rank_stabilized && !saved.rank_stabilized),
        ];
        let keys: Vec<_> = differs.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect();
        (!keys.is_empty())
            .then(|| format!("{} ignored: an adapter that is trained further keeps its own", keys.join(", ")))
    }
}

fn as_targets(asked: &LoraTargets) -> Targets {
    match asked {
        LoraTargets::All => Targets::All,
        LoraTargets::Named(names) => Targets::Named(names.clone()),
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
