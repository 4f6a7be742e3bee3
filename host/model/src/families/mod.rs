//! The registry of model families, and the reading of `config.json` into a [`ModelSpec`].
//!
//! An absent key has transformers' default. Every key that a family reads goes into [`ModelSpec::config_keys`], which
//! checkpoints compare, so a family must go on reading exactly the same keys.

mod experts;
mod family;
mod gemma_decoder;
mod layer_types;
mod llama_like;
mod padding;
mod rope;
pub(crate) mod rope_extension;
#[cfg(test)]
mod rope_tests;
mod sliding_window;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod wrapper_tests;

use fthost_backend::DType;
use fthost_files::Folder;
use fthost_types::{Error, Result};

use self::family::Family;
use crate::error::unsupported_model_type;
use crate::json_settings::JsonSettings;
use crate::peft::ADAPTER_CONFIG;
use crate::spec::ModelSpec;
use crate::stored_quantization::{self, StoredQuantization};
use crate::wrappers::{self, TEXT_CONFIG, TextConfig, Wrapper, find_wrapper};

/// Declares each family's module, and lists its `FAMILY` in `FAMILIES`.
/// `cargo fmt` does not look inside a macro, so these modules are formatted with `rustfmt` itself.
macro_rules! register_families {
    ($($module:ident,)*) => {
        $(mod $module;)*
        const FAMILIES: &[Family] = &[$($module::FAMILY),*];
    };
}

register_families! {
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_moe,
    qwen3_5,
    qwen3_5_moe,
    gemma3,
    gemma4,
    gpt_oss,
    lfm2,
    smollm3,
    ministral3,
    phi3,
    chatglm,
    mamba2,
}

fn find_family(model_type: &str) -> Result<&'static Family> {
    let is_named = |family: &&Family| family.model_type == model_type || family.aliases.contains(&model_type);
    if let Some(family) = FAMILIES.iter().find(is_named) {
        return Ok(family);
    }
    let families = FAMILIES.iter().flat_map(|family| [&[family.model_type], family.aliases].concat());
    Err(unsupported_model_type(model_type, families.chain(wrappers::all().map(|wrapper| wrapper.model_type))))
}

impl ModelSpec {
    /// Reads the `config.json` in a model's folder. It refuses, by name, any setting that is not implemented.
    pub fn read(folder: &Folder) -> Result<Self> {
        let file = match folder.open("config.json") {
            Err(absent) if absent.is_not_found() && folder.open(ADAPTER_CONFIG).is_ok() => {
                let remedy = "name it as adapter_name_or_path, and its base model as model_name_or_path";
                return Err(Error { message: format!("{absent}. {folder} holds an adapter; {remedy}"), ..absent });
            }
            opened => opened?,
        };
        Self::from_config(&JsonSettings::read(&file)?).map_err(|error| error.at(&file.name))
    }

    fn from_config(config: &JsonSettings) -> Result<Self> {
        match find_wrapper(&config.require::<String>("model_type")?) {
            Some(wrapper) => Self::from_wrapper_config(wrapper, config),
            None => Self::from_family_config(config),
        }
    }

    /// Reads the text model inside a multimodal one, and gives its modules the names that they have there.
    fn from_wrapper_config(wrapper: &'static Wrapper, config: &JsonSettings) -> Result<Self> {
        let is_quantized = StoredQuantization::read(config)?.is_some();
        let TextConfig { mut settings, is_nested, ties_missing_head } = wrapper.text_config(config)?;
        if is_quantized {
            let key = stored_quantization::KEY;
            settings.values.insert(key.to_owned(), config.values[key].clone());
        }
        let located = |error: Error| if is_nested { error.at(TEXT_CONFIG) } else { error };
        let mut spec = Self::from_family_config(&settings).map_err(located)?;
        spec.embedding.name = wrappers::EMBEDDING;
        spec.layers_name = wrappers::LAYERS;
        spec.head.norm.name = wrappers::FINAL_NORM;
        spec.config_keys.insert("wrapper's model_type".to_owned(), wrapper.model_type.into());
        Ok(Self { wrapper: Some(wrapper), ties_missing_head, ..spec })
    }

    fn from_family_config(config: &JsonSettings) -> Result<Self> {
        let family = find_family(&config.require::<String>("model_type")?)?;
        // An unsupported setting often explains why the family's keys make no sense, so it is reported first.
        let architecture = (family.read)(config);
        let is_quantized = StoredQuantization::read(config)?.is_some();
        config.expect("hidden_act", &Vec::from_iter(family.hidden_acts.iter().map(ToString::to_string)))?;
        config.expect("attention_dropout", &[0.0])?;
        config.check_supported()?;
        let architecture = architecture?;

        // The keys that are read after this line do not change what the model computes.
        let config_keys = config.keys_read.take();
        Ok(Self {
            model_type: family.model_type.to_owned(),
            config_keys,
            context_len: read_context_len(config, family, &architecture)?,
            padding_id: padding::read_padding_id(config, family.model_type, architecture.vocab_size()),
            dtype: read_dtype(config, is_quantized)?,
            ..architecture
        })
    }
}

fn read_context_len(config: &JsonSettings, family: &Family, architecture: &ModelSpec) -> Result<Option<usize>> {
    let positions = match family.context_key {
        Some(key) => config.get::<f64>(key)?,
        None => None,
    };
    Ok(positions.map(|positions| rope::context_len(architecture, positions)))
}

fn read_dtype(config: &JsonSettings, is_quantized: bool) -> Result<DType> {
    Ok(match config.get::<String>("dtype")?.or(config.get("torch_dtype")?).as_deref() {
        Some("bfloat16") => DType::Bf16,
        Some("float16") => DType::F16,
        // gpt-oss names no type, and transformers dequantizes it to bf16.
        None if is_quantized => DType::Bf16,
        _ => DType::F32,
    })
}
