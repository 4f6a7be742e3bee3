//! `config.json`, read into the settings of one decoder. Absent keys have transformers' defaults.

mod chatglm;
mod llama;
mod mamba2;
pub(crate) mod rope;

use fthost_backend::{DType, MAX_HEAD_DIM, RopeStyle, ScanShape};
use fthost_files::Folder;
use fthost_types::{Error, Result};
use serde_json::{Map, Value};

use crate::json_settings::JsonSettings;
use crate::{ADAPTER_CONFIG, bad_model};

const MAX_LAYERS: usize = 512;
const MAX_WIDTH: usize = 1 << 22;

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub model_type: String,
    /// The keys that decide what the model computes, with their values.
    pub facts: Map<String, Value>,
    /// The most tokens in a sequence that the model was made for, if the config says.
    context: Option<usize>,
    /// What the weights are said to be stored as, for planning without them.
    pub(crate) dtype: DType,
    pub(crate) trunk: Trunk,
    pub(crate) body: Body,
}

/// What every family has around its layers.
#[derive(Clone, Debug)]
pub(crate) struct Trunk {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub layers: usize,
    pub norm_eps: f32,
    pub residual_in_fp32: bool,
    pub tie_word_embeddings: bool,
    pub names: TrunkNames,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TrunkNames {
    pub embeddings: &'static str,
    pub layers: &'static str,
    pub norm: &'static str,
    pub head: &'static str,
}

#[derive(Clone, Debug)]
pub(crate) enum Body {
    Transformer(TransformerConfig),
    Mamba2(Mamba2Spec),
}

#[derive(Clone, Debug)]
pub(crate) struct TransformerConfig {
    pub intermediate_size: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_dim: usize,
    /// One for each pair that turns.
    pub rope_frequencies: Vec<f32>,
    pub rope_style: RopeStyle,
    /// Each layer's sliding window.
    pub windows: Vec<Option<usize>>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
    pub names: LayerNames,
}

/// Where a list has one name, its matrices are fused.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerNames {
    pub qkv: &'static [&'static str],
    pub output: &'static str,
    pub gate_up: &'static [&'static str],
    pub down: &'static str,
}

#[derive(Clone, Debug)]
pub(crate) struct Mamba2Spec {
    pub shape: ScanShape,
    pub conv_kernel: usize,
    pub time_step_limit: [f32; 2],
    pub use_bias: bool,
    pub use_conv_bias: bool,
}

impl ModelSpec {
    pub fn read(folder: &Folder) -> Result<Self> {
        let file = match folder.open("config.json") {
            Err(absent) if absent.is_not_found() && folder.open(ADAPTER_CONFIG).is_ok() => {
                let remedy = "name it as adapter_name_or_path, and its base model as model_name_or_path";
                return Err(Error { message: format!("{absent}. {folder} holds an adapter; {remedy}"), ..absent });
            }
            opened => opened?,
        };
        Self::from_keys(JsonSettings::read(&file)?).map_err(|error| error.at(&file.name))
    }

    pub fn layers(&self) -> usize {
        self.trunk.layers
    }

    pub fn vocab_size(&self) -> usize {
        self.trunk.vocab_size
    }

    /// Warns of a `cutoff_len` that allows rows longer than the model's context.
    pub fn context_warning(&self, cutoff_len: usize) -> Option<String> {
        let context = self.context.filter(|context| cutoff_len > *context)?;
        Some(format!(
            "cutoff_len {cutoff_len} is past the model's context of {context} tokens, so longer rows would reach \
             positions that it was not trained on; set `cutoff_len: {context}` unless you mean to extend the context"
        ))
    }

    fn from_keys(keys: JsonSettings) -> Result<Self> {
        let model_type = match keys.require::<String>("model_type")? {
            // transformers saves a Mistral that has `layer_types` under this name.
            name if name == "ministral" => "mistral".to_owned(),
            name => name,
        };
        let family = match model_type.as_str() {
            "llama" => llama::read(&keys, llama::Variant::Llama),
            "mistral" => llama::read(&keys, llama::Variant::Mistral),
            "qwen2" => llama::read(&keys, llama::Variant::Qwen2),
            "qwen3" => llama::read(&keys, llama::Variant::Qwen3),
            "chatglm" => chatglm::read(&keys),
            "mamba2" => mamba2::read(&keys),
            other => {
                return Err(Error::unsupported(format!(
                    "model_type {other:?} is not supported; llama, mistral, qwen2, qwen3, chatglm and mamba2 are"
                )));
            }
        };
        keys.expect::<Value>("quantization_config", &[])?;
        keys.expect("hidden_act", &["silu", "swish"].map(String::from))?;
        keys.expect("attention_dropout", &[0.0])?;
        keys.check_supported()?;
        let (trunk, body) = family?;
        let facts = keys.asked.take();
        let context = match model_type.as_str() {
            "mamba2" => None,
            "chatglm" => keys.get::<f64>("seq_length")?,
            _ => keys.get::<f64>("max_position_embeddings")?,
        };
        let factor = rope::context_factor(&keys)?;
        let context = context.map(|positions| (positions * factor) as usize);
        let dtype = match keys.get::<String>("dtype")?.or(keys.get("torch_dtype")?).as_deref() {
            Some("bfloat16") => DType::Bf16,
            Some("float16") => DType::F16,
            _ => DType::F32,
        };
        Ok(Self { model_type, facts, context, dtype, trunk, body })
    }
}

/// Reads the size of a head, of which RoPE needs a multiple of `step`.
fn head_dim(keys: &JsonSettings, key: &str, usual: usize, [heads, key_value_heads, step]: [usize; 3]) -> Result<usize> {
    let head_dim = keys.size(key, Some(usual), MAX_HEAD_DIM)?;
    if heads % key_value_heads != 0 || head_dim % step != 0 {
        return Err(bad_model(format!(
            "found {heads} heads of size {head_dim} over {key_value_heads} key-value heads; \
             expected whole groups, and a size that {step} divides"
        )));
    }
    Ok(head_dim)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(more: &str) -> Result<ModelSpec> {
        let text = format!(
            r#"{{"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2,
                "num_hidden_layers": 2, "model_type": "llama", {more}}}"#
        );
        ModelSpec::from_keys(JsonSettings::new(serde_json::from_str(&text).unwrap()))
    }

    fn transformer(more: &str) -> TransformerConfig {
        let Body::Transformer(found) = config(more).unwrap().body else { panic!("{more}") };
        found
    }

    const CHATGLM: &str = r#""model_type": "chatglm", "padded_vocab_size": 9, "num_layers": 1, "ffn_hidden_size": 8,
        "kv_channels": 8"#;
    const FIRST_SLIDES: &str = r#""layer_types": ["sliding_attention", "full_attention"]"#;
    const MAMBA2: &str = r#""model_type": "mamba2", "num_heads": 4, "head_dim": 4, "n_groups": 2"#;

    #[test]
    fn windows_follow_each_familys_rules() {
        for (keys, windows) in [
            (r#""sliding_window": 5"#, [None, None]),
            (r#""model_type": "mistral""#, [Some(4096); 2]),
            (r#""model_type": "mistral", "sliding_window": null"#, [None, None]),
            (r#""model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0"#, [None, None]),
            (
                r#""model_type": "qwen2", "sliding_window": 5, "max_window_layers": 1, "use_sliding_window": true"#,
                [None, Some(5)],
            ),
            (&format!(r#""model_type": "mistral", "sliding_window": 5, {FIRST_SLIDES}"#), [Some(5), None]),
            (&format!(r#""model_type": "ministral", "sliding_window": 5, {FIRST_SLIDES}"#), [Some(5), None]),
            (
                &format!(r#""model_type": "qwen3", "sliding_window": 5, "use_sliding_window": true, {FIRST_SLIDES}"#),
                [Some(5), None],
            ),
            (&format!(r#""sliding_window": 5, {FIRST_SLIDES}"#), [None, None]),
        ] {
            assert_eq!(transformer(keys).windows, windows, "{keys}");
        }
    }

    #[test]
    fn the_context_is_that_of_each_family() {
        for (keys, context) in [
            (r#""max_position_embeddings": 100"#, Some(100)),
            (r#""max_position_embeddings": 100, "rope_scaling": {"type": "linear", "factor": 4}"#, Some(400)),
            (&format!(r#"{CHATGLM}, "multi_query_attention": true, "seq_length": 50"#), Some(50)),
            (MAMBA2, None),
        ] {
            assert_eq!(config(keys).unwrap().context, context, "{keys}");
        }
    }

    #[test]
    fn all_unsupported_settings_are_named_at_once() {
        let keys = r#""hidden_act": "gelu", "rope_scaling": {"rope_type": "yarn"}, "attention_dropout": 0.1"#;
        let message = config(keys).unwrap_err().message;
        assert!(["gelu", "yarn", "attention_dropout"].iter().all(|part| message.contains(part)), "{message}");
    }

    #[test]
    fn both_spellings_of_rope_are_read() {
        let old = transformer(r#""rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}"#);
        let new = transformer(r#""rope_parameters": {"rope_theta": 100, "rope_type": "linear", "factor": 2}"#);
        assert_eq!([old.rope_frequencies, new.rope_frequencies], [[0.5, 0.05]; 2]);
    }

    #[test]
    fn chatglms_rope_ratio_multiplies_the_base() {
        let found = transformer(&format!(r#"{CHATGLM}, "multi_query_attention": true, "rope_ratio": 4"#));
        assert_eq!(found.rope_frequencies, [1.0, 0.005]);
    }

    #[test]
    fn both_spellings_of_infinity_are_read() {
        for high in [r#""Infinity""#, r#"{"__float__": "Infinity"}"#] {
            let body = config(&format!(r#"{MAMBA2}, "time_step_limit": [0.5, {high}]"#)).unwrap().body;
            assert!(matches!(body, Body::Mamba2(Mamba2Spec { time_step_limit: [0.5, f32::INFINITY], .. })), "{high}");
        }
    }

    #[test]
    fn what_would_change_the_mathematics_is_refused_by_name() {
        for (keys, named) in [
            (r#""model_type": "gpt2""#, "gpt2"),
            (r#""hidden_act": "gelu""#, "hidden_act"),
            (r#""rope_scaling": {"rope_type": "longrope"}"#, "longrope"),
            (r#""partial_rotary_factor": 0.5"#, "partial_rotary_factor"),
            (r#""model_type": "mistral", "layer_types": ["full_attention", "chunked_attention"]"#, "chunked_attention"),
            (r#""model_type": "mistral", "layer_types": ["full_attention"]"#, "1 entries for 2 layers"),
            (r#""num_attention_heads": 0"#, "num_attention_heads"),
            (r#""vocab_size": "many""#, "vocab_size"),
            (&format!(r#"{CHATGLM}, "multi_query_attention": false"#), "multi_query_attention"),
            (&format!(r#"{CHATGLM}, "multi_query_attention": true, "rmsnorm": false"#), "rmsnorm"),
            (&format!(r#"{MAMBA2}, "n_groups": 3"#), "3 groups"),
            (&format!(r#"{MAMBA2}, "time_step_limit": [1, 0]"#), "time_step_limit"),
        ] {
            assert!(config(keys).unwrap_err().message.contains(named), "{keys}");
        }
    }
}
