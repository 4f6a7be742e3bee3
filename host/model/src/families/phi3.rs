//! Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini: Llama with fused projections. RoPE may rotate only the front of each
//! head, and its only scaling is longrope.

use fthost_backend::RopeStyle;
use fthost_types::Result;

use super::family::{Family, SILU};
use super::llama_like::LlamaLike;
use super::rope::{self, DEFAULT_THETA, ORIGINAL_MAX_POSITIONS, RopeSettings};
use super::sliding_window;
use crate::blocks::{RopeScaling, RopeSpec};
use crate::json_settings::JsonSettings;
use crate::mixers::MixerSpec;
use crate::spec::ModelSpec;

pub(super) const FAMILY: Family =
    Family { model_type: "phi3", aliases: &[], hidden_acts: SILU, context_key: Some("max_position_embeddings"), read };

const PHI3: LlamaLike = LlamaLike {
    default_rms_norm_eps: 1e-5,
    qkv_names: &["self_attn.qkv_proj"],
    gate_up_names: &["mlp.gate_up_proj"],
    windows: sliding_window::in_every_layer,
    own_rope: Some(read_rope),
    ..LlamaLike::PLAIN
};

fn read(config: &JsonSettings) -> Result<ModelSpec> {
    config.expect("resid_pdrop", &[0.0])?;
    config.expect("embd_pdrop", &[0.0])?;
    let mut spec = PHI3.read(config)?;
    for layer in &mut spec.layers {
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.output_comes_first = true;
        }
    }
    Ok(spec)
}

fn read_rope(config: &JsonSettings, head_dim: usize) -> Result<RopeSpec> {
    let settings = RopeSettings::read(config)?;
    let rotary_dim = settings.partial_rotary_dim(head_dim)?;
    let scaling = match settings.scaling_type()?.as_str() {
        "default" => RopeScaling::None,
        // The first configs of Phi-3 called longrope by these other names.
        "longrope" | "su" | "yarn" => {
            // Even the default of this key overrides a value among RoPE's parameters.
            let original_len = rope::read_len(config, ORIGINAL_MAX_POSITIONS)?.unwrap_or(4096);
            RopeScaling::LongRope(settings.longrope(rotary_dim, original_len)?)
        }
        other => {
            config.note_unsupported(format!("RoPE scaling {other:?} is not supported for phi3; longrope is"));
            RopeScaling::None
        }
    };
    let unscaled = RopeSpec::unscaled(settings.theta(DEFAULT_THETA)?, rotary_dim, RopeStyle::RotateHalf);
    rope::checked(RopeSpec { scaling, ..unscaled })
}
