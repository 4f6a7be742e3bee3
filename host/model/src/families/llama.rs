//! Llama, and Mistral and Qwen, which differ from it in a few settings.

use fthost_backend::{MAX_NORM_WIDTH, RopeStyle};
use fthost_types::Result;
use serde_json::Value;

use super::{Body, LayerNames, MAX_LAYERS, MAX_WIDTH, TransformerConfig, Trunk, TrunkNames, head_dim, rope};
use crate::bad_model;
use crate::json_settings::JsonSettings;

const TRUNK: TrunkNames =
    TrunkNames { embeddings: "model.embed_tokens", layers: "model.layers", norm: "model.norm", head: "lm_head" };

const LAYER: LayerNames = LayerNames {
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    output: "self_attn.o_proj",
    gate_up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
};

#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

pub fn read(keys: &JsonSettings, variant: Variant) -> Result<(Trunk, Body)> {
    let trunk = Trunk {
        vocab_size: keys.size("vocab_size", None, MAX_WIDTH)?,
        hidden_size: keys.size("hidden_size", None, MAX_NORM_WIDTH)?,
        layers: keys.size("num_hidden_layers", None, MAX_LAYERS)?,
        norm_eps: keys.get("rms_norm_eps")?.unwrap_or(1e-6),
        residual_in_fp32: false,
        tie_word_embeddings: keys.flag("tie_word_embeddings", false)?,
        names: TRUNK,
    };
    let heads = keys.size("num_attention_heads", None, MAX_NORM_WIDTH)?;
    // Where the key is absent, and not null, transformers takes the value of the family's first model.
    let usual_key_value_heads = match variant {
        _ if keys.values.contains_key("num_key_value_heads") => heads,
        Variant::Llama => heads,
        Variant::Mistral => heads.min(8),
        Variant::Qwen2 | Variant::Qwen3 => heads.min(32),
    };
    let key_value_heads = keys.size("num_key_value_heads", Some(usual_key_value_heads), heads)?;
    let usual_dim = if variant == Variant::Qwen3 { 128 } else { trunk.hidden_size / heads };
    let head_dim = head_dim(keys, "head_dim", usual_dim, [heads, key_value_heads, 2])?;
    let output_bias = matches!(variant, Variant::Llama | Variant::Qwen3) && keys.flag("attention_bias", false)?;
    let body = TransformerConfig {
        intermediate_size: keys.size("intermediate_size", None, MAX_WIDTH)?,
        heads,
        key_value_heads,
        head_dim,
        rope_frequencies: rope::frequencies(keys, head_dim)?,
        rope_style: RopeStyle::RotateHalf,
        windows: windows(keys, variant, trunk.layers)?,
        qkv_bias: output_bias || variant == Variant::Qwen2,
        output_bias,
        mlp_bias: variant == Variant::Llama && keys.flag("mlp_bias", false)?,
        qk_norm: variant == Variant::Qwen3,
        names: LAYER,
    };
    Ok((trunk, Body::Transformer(body)))
}

fn windows(keys: &JsonSettings, variant: Variant, layers: usize) -> Result<Vec<Option<usize>>> {
    // Here alone, null differs from absent: it switches the window off.
    let window = || match keys.values.get("sliding_window") {
        Some(Value::Null) => keys.get("sliding_window"),
        _ => keys.size("sliding_window", Some(4096), usize::MAX).map(Some),
    };
    let full_layers = match variant {
        Variant::Mistral => 0,
        Variant::Qwen2 | Variant::Qwen3 if keys.flag("use_sliding_window", false)? => {
            keys.get("max_window_layers")?.unwrap_or(28)
        }
        _ => return Ok(vec![None; layers]),
    };
    let window = window()?;
    let Some(kinds) = keys.get::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= full_layers)).collect());
    };
    if kinds.len() != layers {
        return Err(bad_model(format!("layer_types: found {} entries for {layers} layers", kinds.len())));
    }
    if let Some(other) = kinds.iter().find(|kind| !["full_attention", "sliding_attention"].contains(&kind.as_str())) {
        keys.note_unsupported(format!(
            "layer_types: {other:?} is not supported; full_attention and sliding_attention are"
        ));
    }
    Ok(kinds.iter().map(|kind| window.filter(|_| kind == "sliding_attention")).collect())
}
