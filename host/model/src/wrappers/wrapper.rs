//! What a wrapper tells the registry, and how the text model's settings are taken out of its `config.json`.

use fthost_types::Result;
use serde_json::{Map, Value};

use super::names::{NameLayout, inside};
use crate::error::{bad_model, unsupported_model_type};
use crate::json_settings::JsonSettings;

/// The key of a multimodal model's `config.json` that holds the text model's settings.
pub const TEXT_CONFIG: &str = "text_config";
const TIE: &str = "tie_word_embeddings";
/// The module for multi-token prediction, which some checkpoints carry and transformers never loads.
const MTP: &str = "mtp";

#[derive(Debug)]
pub(crate) struct Wrapper {
    /// The `model_type` at the top of `config.json`.
    pub model_type: &'static str,
    /// The text models that may be inside. The first is meant if `text_config` names none.
    pub(super) text_models: &'static [TextModel],
    /// Whether the text model's settings are at the top of a `config.json` that has no `text_config`.
    pub(super) may_be_flat: bool,
    pub(super) tying: Tying,
    /// The modules that only images, video or audio pass through, without the prefix `model.`.
    pub(super) towers: &'static [&'static str],
    /// The older names that transformers also accepts for this model's tensors.
    pub older_layout: Option<NameLayout>,
}

#[derive(Debug)]
pub(super) struct TextModel {
    /// The `model_type` in `text_config`.
    pub model_type: &'static str,
    /// The `model_type` of the family that computes the same on text.
    pub family: &'static str,
    /// Rewrites the settings wherever the family would read them differently from the wrapper in transformers.
    pub translate: fn(&mut Map<String, Value>),
}

impl TextModel {
    /// A text model that is a family as it stands.
    pub const fn of_family(family: &'static str) -> Self {
        Self { model_type: family, family, translate: |_| {} }
    }
}

/// How transformers decides whether the head is tied to the embeddings.
#[derive(Clone, Copy, Debug)]
pub(super) enum Tying {
    /// Only the wrapper's `tie_word_embeddings` counts.
    ByWrapper { default: bool },
    /// The head is tied if the wrapper or its `text_config` says so.
    ByEither,
}

/// The settings of a text model, as its family would find them in a `config.json` of its own.
pub(crate) struct TextConfig {
    pub settings: JsonSettings,
    /// Whether the settings came from `text_config`, and not from the top of the file.
    pub is_nested: bool,
    /// Whether the wrapper ties the head only by default. See `ModelSpec::ties_missing_head`.
    pub ties_missing_head: bool,
}

/// Returns the type of RoPE's scaling that `settings` name, unless they leave RoPE unscaled.
fn scaling_type(settings: &JsonSettings) -> Option<&str> {
    let objects = ["rope_scaling", "rope_parameters"].into_iter().filter_map(|key| settings.values.get(key));
    let mut named = objects.filter_map(|object| object.get("rope_type").or(object.get("type"))?.as_str());
    named.find(|kind| !["default", "mrope"].contains(kind))
}

/// Refuses a scaling that stands only at the top of `config.json`, where it would have no effect.
fn check_rope_is_nested(config: &JsonSettings, text: &JsonSettings) -> Result<()> {
    match scaling_type(config) {
        Some(kind) if scaling_type(text) != Some(kind) => Err(bad_model(format!(
            "RoPE scaling {kind:?} is outside {TEXT_CONFIG}, where the text model does not read it; move it inside"
        ))),
        _ => Ok(()),
    }
}

impl Wrapper {
    /// Takes the text model's settings out of the wrapper's `config`.
    pub fn text_config(&self, config: &JsonSettings) -> Result<TextConfig> {
        let nested = config.get::<Map<String, Value>>(TEXT_CONFIG)?;
        let is_nested = nested.is_some();
        let mut text = JsonSettings::new(match nested {
            Some(nested) => nested,
            None if self.may_be_flat => config.values.clone(),
            None => return Err(bad_model(format!("{TEXT_CONFIG} is missing"))),
        });
        if is_nested {
            check_rope_is_nested(config, &text)?;
        }
        let text_model = self.find_text_model(&text).map_err(|error| error.at(TEXT_CONFIG))?;
        text.values.insert("model_type".to_owned(), text_model.family.into());
        (text_model.translate)(&mut text.values);

        let tied_by_wrapper = config.get::<bool>(TIE)?;
        let is_tied = match self.tying {
            Tying::ByWrapper { default: true } => tied_by_wrapper,
            Tying::ByWrapper { default: false } => Some(tied_by_wrapper == Some(true)),
            Tying::ByEither => {
                Some(tied_by_wrapper == Some(true) || text.flag(TIE, false).map_err(|error| error.at(TEXT_CONFIG))?)
            }
        };
        if let Some(is_tied) = is_tied {
            text.values.insert(TIE.to_owned(), is_tied.into());
        }
        // transformers loads the whole model in the wrapper's type.
        if let Some(dtype) = config.get::<String>("dtype")?.or(config.get("torch_dtype")?) {
            text.values.insert("dtype".to_owned(), dtype.into());
        }
        Ok(TextConfig { settings: text, is_nested, ties_missing_head: is_tied.is_none() })
    }

    fn find_text_model(&self, text: &JsonSettings) -> Result<&'static TextModel> {
        // A flat config names only the wrapper, and transformers 4 copied that name into `text_config`.
        let named = text.get::<String>("model_type")?.filter(|named| named != self.model_type);
        let Some(named) = named else { return Ok(&self.text_models[0]) };
        let supported = self.text_models.iter().map(|model| model.model_type);
        let found = self.text_models.iter().find(|model| model.model_type == named);
        found.ok_or_else(|| unsupported_model_type(&named, supported))
    }

    /// Whether the tensor or module `name` takes no part in what the model computes from text.
    pub fn skips(&self, name: &str) -> bool {
        let name = name.trim_start_matches("model.");
        self.towers.iter().chain([&MTP]).any(|module| inside(name, module).is_some())
    }
}
