//! The architecture of Llama, and the settings in which other families differ from it.

use fthost_backend::{Activation, MAX_HEAD_DIM, MAX_NORM_WIDTH};
use fthost_types::Result;

use super::family::{MAX_LAYERS, MAX_WIDTH, check_heads};
use super::rope;
use super::rope_extension::ExtensionBasis;
use crate::blocks::{FeedForwardSpec, HeadSpec, MlpBlockSpec, MlpNames, MlpSpec, NormSpec, RopeSpec};
use crate::json_settings::JsonSettings;
use crate::layer::LayerSpec;
use crate::mixers::{AttentionNames, AttentionSpec, MixerSpec, QkNormSpec};
use crate::spec::{EmbeddingSpec, ModelSpec};

/// Reads a family's RoPE, given the size of a head.
type ReadRope = fn(&JsonSettings, usize) -> Result<RopeSpec>;

/// A family whose layers are attention and a SwiGLU MLP, under Llama's names.
pub(super) struct LlamaLike {
    /// The number of key-value heads when the key is absent. Without a default, it is the number of query heads.
    pub default_key_value_heads: Option<usize>,
    /// The size of a head when the key is absent. Without a default, the heads divide `hidden_size` among them.
    pub default_head_dim: Option<usize>,
    pub default_rope_theta: f32,
    pub default_rms_norm_eps: f32,
    pub default_tie_word_embeddings: bool,
    /// The names of the q, k and v projections, or the one name of their fused matrix.
    pub qkv_names: &'static [&'static str],
    /// The names of the gate and up projections, or the one name of their fused matrix.
    pub gate_up_names: &'static [&'static str],
    pub qkv_bias: Bias,
    pub output_bias: Bias,
    pub mlp_bias: Bias,
    /// Whether each head of q and of k is normalised.
    pub qk_norm: bool,
    /// Reads each layer's sliding window, given the number of layers.
    pub windows: fn(&JsonSettings, usize) -> Result<Vec<Option<usize>>>,
    /// Reads whether each layer has RoPE, given the number of layers.
    pub rope_layers: fn(&JsonSettings, usize) -> Result<Vec<bool>>,
    /// The reader of a RoPE that has other rules than Llama's. `default_rope_theta` does not apply to it, and
    /// the key `rope_scaling` may not replace its scaling.
    pub own_rope: Option<ReadRope>,
}

/// Whether a kind of linear layer has a bias.
#[derive(Clone, Copy)]
pub(super) enum Bias {
    Never,
    Always,
    /// The layer has a bias if this key of `config.json` is true.
    IfKey(&'static str),
}

impl Bias {
    fn read(self, config: &JsonSettings) -> Result<bool> {
        match self {
            Self::Never => Ok(false),
            Self::Always => Ok(true),
            Self::IfKey(key) => config.flag(key, false),
        }
    }
}

impl LlamaLike {
    /// The settings of a family with no biases, no sliding window, and RoPE in every layer.
    pub const PLAIN: Self = Self {
        default_key_value_heads: None,
        default_head_dim: None,
        default_rope_theta: rope::DEFAULT_THETA,
        default_rms_norm_eps: 1e-6,
        default_tie_word_embeddings: false,
        qkv_names: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        gate_up_names: &["mlp.gate_proj", "mlp.up_proj"],
        qkv_bias: Bias::Never,
        output_bias: Bias::Never,
        mlp_bias: Bias::Never,
        qk_norm: false,
        windows: |_, layer_count| Ok(vec![None; layer_count]),
        rope_layers: |_, layer_count| Ok(vec![true; layer_count]),
        own_rope: None,
    };

    pub fn read(&self, config: &JsonSettings) -> Result<ModelSpec> {
        // With `is_causal: false`, transformers lets each token see later ones too. The key is read only if it is
        // there, so that the keys which checkpoints compare stay the same.
        if config.values.contains_key("is_causal") {
            config.expect("is_causal", &[true])?;
        }
        let vocab_size = config.size("vocab_size", None, MAX_WIDTH)?;
        let hidden_size = config.size("hidden_size", None, MAX_NORM_WIDTH)?;
        let layer_count = config.size("num_hidden_layers", None, MAX_LAYERS)?;
        let eps = config.get("rms_norm_eps")?.unwrap_or(self.default_rms_norm_eps);
        let is_tied = config.flag("tie_word_embeddings", self.default_tie_word_embeddings)?;
        let attention = self.read_attention(config, hidden_size, eps)?;
        let intermediate_size = config.size("intermediate_size", None, MAX_WIDTH)?;
        let rope = match self.own_rope {
            Some(read_rope) => read_rope(config, attention.head_dim)?,
            None => rope::read(config, attention.head_dim, self.default_rope_theta)?,
        };
        let windows = (self.windows)(config, layer_count)?;
        let rope_layers = (self.rope_layers)(config, layer_count)?;
        let mlp = MlpSpec {
            activation: Activation::Silu,
            intermediate_size,
            bias: self.mlp_bias.read(config)?,
            names: MlpNames { gate_up: self.gate_up_names, down: "mlp.down_proj" },
        };

        let mut layers = Vec::new();
        for (window, has_rope) in windows.into_iter().zip(rope_layers) {
            layers.push(LayerSpec {
                mixer_norm: NormSpec::new("input_layernorm", eps),
                mixer: MixerSpec::Attention(AttentionSpec { window, ..attention }),
                rope: has_rope.then(|| rope.clone()),
                feed_forward: Some(FeedForwardSpec::Mlp(MlpBlockSpec {
                    norm: NormSpec::new("post_attention_layernorm", eps),
                    mlp,
                })),
            });
        }
        let embedding = EmbeddingSpec { name: "model.embed_tokens", vocab_size, hidden_size };
        let head = HeadSpec { norm: NormSpec::new("model.norm", eps), name: "lm_head", is_tied };
        let extension_basis = Some(ExtensionBasis::read(config, &rope, self.own_rope.is_none())?);
        Ok(ModelSpec { extension_basis, ..ModelSpec::new(embedding, "model.layers", layers, head) })
    }

    /// Reads what the attention of all layers has in common, which is everything but the window.
    fn read_attention(&self, config: &JsonSettings, hidden_size: usize, eps: f32) -> Result<AttentionSpec> {
        let heads = config.size("num_attention_heads", None, MAX_NORM_WIDTH)?;
        // In transformers, the family's default applies only if the key is absent. Null means as many as `heads`.
        let default_key_value_heads = match self.default_key_value_heads {
            Some(default) if !config.values.contains_key("num_key_value_heads") => heads.min(default),
            _ => heads,
        };
        let key_value_heads = config.size("num_key_value_heads", Some(default_key_value_heads), heads)?;
        let default_head_dim = self.default_head_dim.unwrap_or(hidden_size / heads);
        let head_dim = config.size("head_dim", Some(default_head_dim), MAX_HEAD_DIM)?;
        check_heads(heads, key_value_heads, head_dim, 2)?;
        let qk_norm =
            QkNormSpec { q: NormSpec::new("self_attn.q_norm", eps), k: NormSpec::new("self_attn.k_norm", eps) };
        let names = AttentionNames { qkv: self.qkv_names, output: "self_attn.o_proj" };
        Ok(AttentionSpec {
            qkv_bias: self.qkv_bias.read(config)?,
            output_bias: self.output_bias.read(config)?,
            qk_norm: self.qk_norm.then_some(qk_norm),
            ..AttentionSpec::plain(heads, key_value_heads, head_dim, names)
        })
    }
}
