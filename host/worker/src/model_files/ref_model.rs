//! The files of `ref_model`: a reference model for DPO or KTO that is not the policy's own base.

use std::hash::{DefaultHasher, Hash, Hasher};

use fthost_config::Settings;
use fthost_data::Tokenizer;
use fthost_engine::{Lora, Planner, Workload};
use fthost_hub::ModelSource;
use fthost_model::Storage;
use fthost_types::{Error, Reason, Result};

use super::{JobVocabulary, ModelFiles};
use crate::planning::storage;
use crate::resolver::DatasetResolver;

/// Each key of the policy, with the key that does the same for the reference model.
const KEYS: [(&str, &str); 3] = [
    ("model_name_or_path", "ref_model"),
    ("adapter_name_or_path", "ref_model_adapters"),
    ("quantization_bit", "ref_model_quantization_bit"),
];

pub struct RefModelFiles {
    source: ModelSource,
    /// The settings of a job that would evaluate this model.
    settings: Settings,
    /// The tokens that the policy has gained, from its adapters or from the config. This model gains them too.
    policy_vocabulary: JobVocabulary,
    pub files: ModelFiles,
    /// The last of `ref_model_adapters`, or else an adapter without any target.
    pub lora: Lora,
    pub notices: Vec<String>,
}

impl RefModelFiles {
    /// Reads the configs and the tensor headers of the config's `ref_model`, if it has one. It downloads no weights.
    pub fn find(resolver: &DatasetResolver, settings: &Settings, policy: &ModelFiles) -> Result<Option<Self>> {
        let Some(settings) = settings.of_ref_model()? else { return Ok(None) };
        let source = ModelSource::find(resolver.files, &settings.model, resolver.allowed_on_hub, resolver.outbox);
        let vocabulary = policy.origin.vocabulary.clone();
        let found =
            source.and_then(|source| Self::read(resolver, source, settings, vocabulary)).map_err(Self::blame)?;
        let own_size = found.files.base.spec.vocab_size();
        let policy_size = policy.base.spec.vocab_size();
        if own_size != policy_size {
            return Err(found.other_vocabulary(&format!("it has {own_size} tokens, and the policy has {policy_size}")));
        }
        Ok(Some(found))
    }

    fn read(
        resolver: &DatasetResolver,
        source: ModelSource,
        settings: Settings,
        policy_vocabulary: JobVocabulary,
    ) -> Result<Self> {
        let files = ModelFiles::read_beside_policy(resolver, source.folder.clone(), &settings, &policy_vocabulary)?;
        let lora = files.lora(&settings)?;
        let about_config = files.config_notices(&settings, &lora.layout);
        let notices = about_config.iter().chain(&files.origin.notices).map(|text| Self::reword(text)).collect();
        Ok(Self { source, settings, policy_vocabulary, files, lora, notices })
    }

    /// Downloads the weights of a model from the hub, and reads its files again.
    pub fn fetch_weights(self, resolver: &DatasetResolver) -> Result<Self> {
        if !self.source.is_on_hub() {
            return Ok(self);
        }
        let Self { source, settings, policy_vocabulary, files, .. } = self;
        drop(files);
        source
            .fetch_weights(resolver.outbox)
            .and_then(|()| Self::read(resolver, source, settings, policy_vocabulary))
            .map_err(Self::blame)
    }

    pub fn require_weights(&self) -> Result<()> {
        self.files.require_weights().map_err(Self::blame)
    }

    /// The code that reads a model speaks of the policy's keys. This makes its message speak of the reference model's.
    pub fn reword(message: &str) -> String {
        let mut message = message.to_owned();
        for (policy_key, own_key) in KEYS {
            message = message.replace(policy_key, own_key);
        }
        if message.starts_with("ref_model") { message } else { format!("ref_model: {message}") }
    }

    /// Makes an error name the reference model as its cause.
    pub fn blame(error: Error) -> Error {
        Error { message: Self::reword(&error.message), ..error }
    }

    /// How the model is held on its device in a run with these `settings`, which may be a variant that advice tries.
    pub fn storage(settings: &Settings) -> Storage {
        let mut model = settings.model.clone();
        model.bits = settings.preference.ref_model.as_ref().and_then(|ref_model| ref_model.bits);
        storage(&model)
    }

    /// Makes the `planner` of the `policy`'s workload plan this model's scoring too.
    pub fn add_to<'a>(
        &'a self,
        planner: Planner<'a>,
        policy: Workload<'a>,
        settings: &Settings,
    ) -> Result<Planner<'a>> {
        let scoring = Workload {
            base: &self.files.base,
            storage: Self::storage(settings),
            tuning: &self.lora,
            trains: false,
            group_output: None,
            new_tokens_past_cutoff: None,
            ..policy
        };
        planner.with_reference(scoring).map_err(Self::blame)
    }

    /// Refuses a tokenizer in which one of the `policy`'s ids means something else. Returns a notice if there is no
    /// tokenizer to compare. Only one tokenizer is in memory at a time.
    pub fn check_tokens(&self, policy: &ModelFiles) -> Result<Option<String>> {
        if Tokenizer::have_same_tokens(&self.files.origin.tokenizer_folder, &policy.origin.tokenizer_folder) {
            return Ok(None);
        }
        let hash_of = |token: Option<String>| {
            let mut hasher = DefaultHasher::new();
            token.hash(&mut hasher);
            hasher.finish()
        };
        let ids = 0..policy.base.spec.vocab_size() as u32;
        let own_hashes: Vec<_> = match self.files.tokenizer() {
            Ok(tokenizer) => ids.clone().map(|id| hash_of(tokenizer.id_to_token(id))).collect(),
            Err(error) if error.is_not_found() => {
                let folder = &self.files.folder;
                return Ok(Some(format!(
                    "ref_model: {folder} has no tokenizer, so its tokens are taken to be the policy's"
                )));
            }
            Err(error) => return Err(Self::blame(error)),
        };
        let tokenizer = policy.tokenizer()?;
        for (id, own_hash) in ids.zip(own_hashes) {
            if let Some(token) = tokenizer.id_to_token(id)
                && hash_of(Some(token.clone())) != own_hash
            {
                return Err(self.other_vocabulary(&format!("its token {id} is not the policy's {token:?}")));
            }
        }
        Ok(None)
    }

    fn other_vocabulary(&self, difference: &str) -> Error {
        let message = format!(
            "ref_model: {} has another vocabulary than model_name_or_path: {difference}. Name a model with the same \
             vocabulary, or remove ref_model to compare with the policy's own base",
            self.settings.model.name_or_path
        );
        Error::invalid(Reason::BadModel, message)
    }
}
