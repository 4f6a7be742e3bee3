//! All that is known of a job's model and adapters before any weight is read.

mod adapter_origin;
mod experts;
mod quantization;
mod ref_model;
mod rope_scaling;
mod trained_modules;
mod value_head;

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use fthost_config::{DataSettings, LoraSettings, LoraTargets, Settings};
use fthost_data::{Encoder, ReadingCost, Tokenizer};
use fthost_engine::{Lora, LoraInit};
use fthost_files::Folder;
use fthost_model::{
    ADAPTER_CONFIG, BaseModel, LoraLayout, LoraSpec, Model, ModelSpec, SavedAdapter, Targets, TensorFiles,
    TrainedModulesSpec,
};
use fthost_types::{Bytes, Error, Result};

pub use self::adapter_origin::AdapterOrigin;
use self::adapter_origin::JobVocabulary;
pub use self::ref_model::RefModelFiles;
pub use self::rope_scaling::{apply_rope_scaling, changed_rope_notice, describe_rope_scaling};
pub use self::trained_modules::TokenSource;
use crate::link::Outbox;
use crate::manifest;
use crate::resolver::DatasetResolver;

const DEFAULT_LORA_RANK: usize = 8;

pub struct ModelFiles {
    pub folder: Folder,
    pub base: Rc<BaseModel>,
    /// Why the model's weights were not found, if they were not. Such a model can still be planned.
    pub missing_weights: Option<Error>,
    /// The saved adapter that is trained further or evaluated. Adapters that are merged belong to `base`.
    pub adapter: Option<Rc<SavedAdapter>>,
    pub origin: AdapterOrigin,
    /// The folder with the value head that the job's last adapter or its model comes with, if there is one.
    pub value_head_folder: Option<Folder>,
    /// The notices about how the job scales RoPE.
    pub rope_notices: Vec<String>,
    /// The memory that the plan sets aside for the tokenizer.
    pub tokenizer_bytes: Bytes,
    /// The memory that reading the job's datasets takes, besides the usual allowance.
    pub reading_cost: ReadingCost,
}

impl ModelFiles {
    /// Reads the configs and the tensor headers of the model in `folder`, and of the config's adapters.
    pub fn read(resolver: &DatasetResolver, folder: Folder, settings: &Settings) -> Result<Self> {
        Self::read_beside_policy(resolver, folder, settings, &JobVocabulary::default())
    }

    /// Works like [`Self::read`], and also adds the tokens of the `policy`, as a reference model needs them.
    fn read_beside_policy(
        resolver: &DatasetResolver,
        folder: Folder,
        settings: &Settings,
        policy: &JobVocabulary,
    ) -> Result<Self> {
        let mut spec = ModelSpec::read(&folder)?;
        check_towers_are_frozen(&spec, settings)?;
        let (weights, missing_weights) = match TensorFiles::of_model(&folder) {
            Err(error) if error.is_not_found() => (None, Some(error)),
            opened => (Some(opened?), None),
        };
        let open_adapter = |path: &Path| open_adapter(&resolver.adapter(path)?, &spec, settings);
        let at_key = |error: Error| error.at("adapter_name_or_path");
        let adapter = settings.model.adapter.as_deref().map(open_adapter).transpose().map_err(at_key)?;
        let merged: Result<_> = settings.model.merged.iter().map(|path| open_adapter(path)).collect();
        let merged = merged.map_err(at_key)?;
        let origin = AdapterOrigin::beside_policy(resolver, &folder, settings, policy)?;
        let rope_notices = apply_rope_scaling(&mut spec, settings, origin.trained_with.as_ref())?;
        let tokenizer_bytes = Tokenizer::allowance(&origin.tokenizer_folder, spec.vocab_size())?;
        let mut base = BaseModel::new(spec, weights)?;
        base.grow_vocabulary(&origin.vocabulary.growth)?;
        base.merge(merged)?;
        Ok(Self {
            value_head_folder: value_head::find_folder(resolver, &folder, settings)?,
            folder,
            base: Rc::new(base),
            missing_weights,
            adapter: adapter.map(Rc::new),
            origin,
            rope_notices,
            tokenizer_bytes,
            reading_cost: ReadingCost::default(),
        })
    }

    pub fn require_weights(&self) -> Result<()> {
        match &self.missing_weights {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Returns the job's tuning method. A saved adapter keeps its own LoRA settings, whatever the config says.
    pub fn lora(&self, settings: &Settings) -> Result<Lora> {
        let (spec, init) = match &self.adapter {
            Some(saved) => (saved.spec.clone(), LoraInit::Saved(Rc::clone(saved))),
            None => (new_lora_spec(settings, self.new_trained_modules(settings)?), LoraInit::Seed(settings.train.seed)),
        };
        let loraplus_lr_ratio = settings.optimizer.loraplus_lr_ratio;
        let layout = LoraLayout::new(&self.base, &spec)?;
        experts::check_aux_loss(settings, &layout)?;
        if self.adapter.is_none() {
            trained_modules::check_quantization(settings, self.base.quantization.is_some(), &layout)?;
        }
        let value_head = self.value_head(settings, &layout)?;
        Ok(Lora { base: Rc::clone(&self.base), layout, init, loraplus_lr_ratio, value_head })
    }

    /// Refuses a saved adapter with tensors that `layout` has no place for, or one that lies on other adapters than it
    /// was trained on. This reads weights, so planning skips it.
    pub fn check_adapter(&self, layout: &LoraLayout) -> Result<()> {
        self.origin.check_earlier_adapters(&self.base)?;
        match &self.adapter {
            Some(saved) => saved.check_extras(layout, &self.base),
            None => Ok(()),
        }
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.origin.load_tokenizer(&self.base.spec.model_type)
    }

    pub fn encoder(&self, settings: &DataSettings, outbox: &Outbox) -> Result<Encoder> {
        let tokenizer = self.tokenizer()?;
        let settings = self.origin.data_settings(settings, Some(&self.base), outbox);
        Encoder::new(tokenizer.into(), &settings)
    }

    /// Says what in the model's folder was not loaded, or was loaded differently from what `config.json` says.
    pub fn loading_notices(&self, model: &Model) -> Vec<String> {
        let folder = &self.folder;
        let mut notices = Vec::new();
        if let Some(first) = model.unused_tensors.first() {
            let count = model.unused_tensors.len();
            notices.push(format!("{folder}: config.json has no place for {count} of the tensors, such as {first}"));
        }
        if self.base.has_own_head {
            notices.push(format!(
                "{folder}: {} ignored: the weights have a head that differs from the embeddings, so both are loaded, \
                 as in transformers",
                self.base.spec.tie_key()
            ));
        }
        if folder.open(ADAPTER_CONFIG).is_ok() {
            notices.push(format!(
                "{folder}: holds an adapter beside the model, which is applied only if adapter_name_or_path names it"
            ));
        }
        notices
    }

    /// Says what the user must be told about the config, now that the model and the adapter are known.
    pub fn config_notices(&self, settings: &Settings, layout: &LoraLayout) -> Vec<String> {
        let mut notices = Vec::from_iter(self.overruled_lora_keys(settings, layout));
        notices.extend(self.trained_module_notices(settings, layout));
        notices.extend(self.value_head_notices(settings, layout));
        notices.extend(experts::notices(settings, layout));
        notices.extend(self.rope_notices.clone());
        notices.extend(self.origin.vocabulary.notices.clone());
        notices.extend(quantization::notices(&self.base, &settings.model));
        notices.extend(self.base.spec.context_warning(settings.data.cutoff_len));
        if settings.trains() && self.adapter.as_ref().is_some_and(|saved| saved.freezes_b) {
            notices.push("the adapter is trained further as plain LoRA, though MiCA freezes its B matrices".to_owned());
        }
        notices
    }

    /// Names the config's LoRA keys that the saved adapter overrules, if there are any.
    fn overruled_lora_keys(&self, settings: &Settings, layout: &LoraLayout) -> Option<String> {
        let lora = &settings.lora;
        let saved = &self.adapter.as_ref()?.spec;
        let differs = [
            ("lora_rank", lora.rank.is_some_and(|rank| rank != saved.rank || !saved.rank_pattern.is_empty())),
            ("lora_alpha", lora.alpha.is_some_and(|alpha| alpha != saved.alpha || !saved.alpha_pattern.is_empty())),
            ("lora_dropout", lora.dropout.is_some_and(|dropout| dropout != saved.dropout)),
            ("lora_target", lora.targets.as_ref().is_some_and(|asked| !layout.has_targets(&as_targets(asked)))),
            ("additional_target", self.overrules_additional_target(settings, layout)),
            ("use_rslora", lora.rank_stabilized && !saved.rank_stabilized),
            ("use_dora", lora.use_dora.is_some_and(|is_dora| is_dora != saved.is_dora)),
        ];
        let keys: Vec<_> = differs.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect();
        if keys.is_empty() {
            return None;
        }
        Some(format!("{} ignored: an adapter that is trained further keeps its own", keys.join(", ")))
    }
}

/// Refuses to train a multimodal model under keys that ask to train more than its text model. A model for text alone
/// has no towers, so the keys mean nothing for it.
fn check_towers_are_frozen(spec: &ModelSpec, settings: &Settings) -> Result<()> {
    let LoraSettings { freeze_vision_tower, freeze_projector, .. } = settings.lora;
    let keys = [("freeze_vision_tower", freeze_vision_tower), ("freeze_multi_modal_projector", freeze_projector)];
    let unfrozen: Vec<_> =
        keys.iter().filter(|(_, freezes)| !freezes).map(|(key, _)| format!("{key}: false")).collect();
    if unfrozen.is_empty() || !spec.is_multimodal() || !settings.trains() {
        return Ok(());
    }
    Err(Error::unsupported(format!(
        "not supported, because only the text model of a multimodal model is trained: {}. Remove it",
        unfrozen.join(", ")
    )))
}

fn open_adapter(folder: &Folder, model: &ModelSpec, settings: &Settings) -> Result<SavedAdapter> {
    // This refuses an adapter that a later release saved in an unknown format.
    manifest::read(folder)?;
    // A trainer reads its initial adapter again later, when the guest may have saved over it. So it keeps a copy.
    let mut adapter = if settings.is_trainer { SavedAdapter::snapshot(folder) } else { SavedAdapter::open(folder) }?;
    adapter.match_to(model)?;
    Ok(adapter)
}

/// A model that is only evaluated gets an adapter without any target, which is the same as no adapter.
fn new_lora_spec(settings: &Settings, trained_modules: TrainedModulesSpec) -> LoraSpec {
    let lora = &settings.lora;
    let rank = lora.rank.unwrap_or(DEFAULT_LORA_RANK);
    let targets = match &lora.targets {
        _ if !settings.trains() => Targets::Named(Vec::new()),
        None => Targets::All,
        Some(asked) => as_targets(asked),
    };
    LoraSpec {
        rank,
        alpha: lora.alpha.unwrap_or(2.0 * rank as f64),
        rank_pattern: BTreeMap::new(),
        alpha_pattern: BTreeMap::new(),
        dropout: lora.dropout.unwrap_or(0.0),
        rank_stabilized: lora.rank_stabilized,
        is_dora: settings.trains() && lora.use_dora.unwrap_or(false),
        targets,
        trained_modules,
    }
}

fn as_targets(asked: &LoraTargets) -> Targets {
    match asked {
        LoraTargets::All => Targets::All,
        LoraTargets::Named(names) => Targets::Named(names.clone()),
    }
}
