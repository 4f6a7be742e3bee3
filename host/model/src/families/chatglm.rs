//! ChatGLM3: fused projections, and RoPE over the first half of each head.

use fthost_backend::{MAX_NORM_WIDTH, RopeStyle};
use fthost_types::Result;

use super::{Body, LayerNames, MAX_LAYERS, MAX_WIDTH, TransformerConfig, Trunk, TrunkNames, head_dim, rope};
use crate::json_settings::JsonSettings;

const TRUNK: TrunkNames = TrunkNames {
    embeddings: "transformer.embedding.word_embeddings",
    layers: "transformer.encoder.layers",
    norm: "transformer.encoder.final_layernorm",
    head: "transformer.output_layer",
};

const LAYER: LayerNames = LayerNames {
    qkv: &["self_attention.query_key_value"],
    output: "self_attention.dense",
    gate_up: &["mlp.dense_h_to_4h"],
    down: "mlp.dense_4h_to_h",
};

pub fn read(keys: &JsonSettings) -> Result<(Trunk, Body)> {
    keys.expect("rmsnorm", &[true])?;
    keys.expect("post_layer_norm", &[true])?;
    keys.expect("apply_residual_connection_post_layernorm", &[false])?;
    keys.expect("hidden_dropout", &[0.0])?;
    keys.expect("quantization_bit", &[0])?;
    keys.expect::<u64>("pre_seq_len", &[])?;
    // The first ChatGLM has this key. Without shared keys, the fused matrix has another order.
    keys.expect::<bool>("position_encoding_2d", &[])?;
    keys.require::<bool>("multi_query_attention")?;
    keys.expect("multi_query_attention", &[true])?;

    let trunk = Trunk {
        vocab_size: keys.size("padded_vocab_size", None, MAX_WIDTH)?,
        hidden_size: keys.size("hidden_size", None, MAX_NORM_WIDTH)?,
        layers: keys.size("num_layers", None, MAX_LAYERS)?,
        norm_eps: keys.get("layernorm_epsilon")?.unwrap_or(1e-5),
        residual_in_fp32: keys.flag("fp32_residual_connection", false)?,
        tie_word_embeddings: false,
        names: TRUNK,
    };
    let heads = keys.size("num_attention_heads", None, MAX_NORM_WIDTH)?;
    let key_value_heads = keys.size("multi_query_group_num", Some(1), heads)?;
    let head_dim = head_dim(keys, "kv_channels", 128, [heads, key_value_heads, 4])?;
    let bias = keys.flag("add_bias_linear", false)?;
    let theta = 1e4 * keys.get("rope_ratio")?.unwrap_or(1.0);
    let body = TransformerConfig {
        intermediate_size: keys.size("ffn_hidden_size", None, MAX_WIDTH)?,
        heads,
        key_value_heads,
        head_dim,
        rope_frequencies: rope::checked(rope::plain(theta, head_dim / 2).collect())?,
        rope_style: RopeStyle::Interleaved,
        windows: vec![None; trunk.layers],
        qkv_bias: keys.flag("add_qkv_bias", false)? || bias,
        output_bias: bias,
        mlp_bias: bias,
        qk_norm: false,
        names: LAYER,
    };
    Ok((trunk, Body::Transformer(body)))
}
