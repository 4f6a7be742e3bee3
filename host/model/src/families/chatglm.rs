//! ChatGLM3: fused projections, and RoPE over the first half of each head.

use fthost_backend::{Activation, MAX_HEAD_DIM, MAX_NORM_WIDTH, RopeStyle};
use fthost_types::Result;

use super::family::{Family, MAX_LAYERS, MAX_WIDTH, SILU, check_heads};
use super::rope;
use crate::blocks::{FeedForwardSpec, HeadSpec, MlpBlockSpec, MlpNames, MlpSpec, NormSpec, RopeSpec};
use crate::json_settings::JsonSettings;
use crate::layer::LayerSpec;
use crate::mixers::{AttentionNames, AttentionSpec, MixerSpec};
use crate::spec::{EmbeddingSpec, ModelSpec};

pub(super) const FAMILY: Family =
    Family { model_type: "chatglm", aliases: &[], hidden_acts: SILU, context_key: Some("seq_length"), read };

fn read(config: &JsonSettings) -> Result<ModelSpec> {
    config.expect("rmsnorm", &[true])?;
    config.expect("post_layer_norm", &[true])?;
    config.expect("apply_residual_connection_post_layernorm", &[false])?;
    config.expect("hidden_dropout", &[0.0])?;
    config.expect("quantization_bit", &[0])?;
    config.expect::<u64>("pre_seq_len", &[])?;
    // Only the first ChatGLM has this key.
    config.expect::<bool>("position_encoding_2d", &[])?;
    // Without multi-query attention, the rows of the fused matrix are in another order.
    config.require::<bool>("multi_query_attention")?;
    config.expect("multi_query_attention", &[true])?;

    let vocab_size = config.size("padded_vocab_size", None, MAX_WIDTH)?;
    let hidden_size = config.size("hidden_size", None, MAX_NORM_WIDTH)?;
    let layer_count = config.size("num_layers", None, MAX_LAYERS)?;
    let eps = config.get("layernorm_epsilon")?.unwrap_or(1e-5);
    let residual_in_fp32 = config.flag("fp32_residual_connection", false)?;
    let heads = config.size("num_attention_heads", None, MAX_NORM_WIDTH)?;
    let key_value_heads = config.size("multi_query_group_num", Some(1), heads)?;
    let head_dim = config.size("kv_channels", Some(128), MAX_HEAD_DIM)?;
    check_heads(heads, key_value_heads, head_dim, 4)?;
    let bias = config.flag("add_bias_linear", false)?;
    let theta = rope::DEFAULT_THETA * config.get("rope_ratio")?.unwrap_or(1.0);
    let intermediate_size = config.size("ffn_hidden_size", None, MAX_WIDTH)?;
    let rope = rope::checked(RopeSpec::unscaled(theta, head_dim / 2, RopeStyle::Interleaved))?;

    let names = AttentionNames { qkv: &["self_attention.query_key_value"], output: "self_attention.dense" };
    let layer = LayerSpec {
        mixer_norm: NormSpec::new("input_layernorm", eps),
        mixer: MixerSpec::Attention(AttentionSpec {
            qkv_bias: config.flag("add_qkv_bias", false)? || bias,
            output_bias: bias,
            ..AttentionSpec::plain(heads, key_value_heads, head_dim, names)
        }),
        rope: Some(rope),
        feed_forward: Some(FeedForwardSpec::Mlp(MlpBlockSpec {
            norm: NormSpec::new("post_attention_layernorm", eps),
            mlp: MlpSpec {
                activation: Activation::Silu,
                intermediate_size,
                bias,
                names: MlpNames { gate_up: &["mlp.dense_h_to_4h"], down: "mlp.dense_4h_to_h" },
            },
        })),
    };
    let embedding = EmbeddingSpec { name: "transformer.embedding.word_embeddings", vocab_size, hidden_size };
    let head = HeadSpec {
        norm: NormSpec::new("transformer.encoder.final_layernorm", eps),
        name: "transformer.output_layer",
        is_tied: false,
    };
    let spec = ModelSpec::new(embedding, "transformer.encoder.layers", vec![layer; layer_count], head);
    Ok(ModelSpec { residual_in_fp32, ..spec })
}
