//! How the optimizer treats what an adapter trains besides LoRA: whole copies of modules, and the rows of some tokens.

use fthost_model::{HeadOutput, TrainedTensor};

use crate::params::{ParamHyperparameters, ParamSpec};

/// These tensors lie after LoRA's own in a flat buffer.
const FIRST_SECTION: u32 = 16;

/// Whether transformers' `Trainer` decays the weight of `module`. It goes by the name alone, so it spares
/// `input_layernorm` and `q_norm`, but not Mamba-2's `norm_f`.
fn is_decayed_by_name(module: &str) -> bool {
    let name = module.to_lowercase();
    let has_spared_word = ["bias", "layernorm", "rmsnorm"].iter().any(|word| name.contains(word));
    let is_in_norm = name.split('.').any(|part| part == "norm" || part.ends_with("_norm"));
    !has_spared_word && !is_in_norm
}

/// Declares one of the tensors, which may belong to a `head`.
///
/// LoRA+ has rules of its own, in PEFT as in LLaMA-Factory. It gives every vector the learning rate of B. It spares
/// only biases and `nn.LayerNorm` from weight decay, and so it decays an RMSNorm.
pub(super) fn declare(tensor: &TrainedTensor, loraplus_lr_ratio: Option<f64>, head: Option<HeadOutput>) -> ParamSpec {
    let is_vector = tensor.shape.len() == 1;
    let hyperparameters = ParamHyperparameters {
        lr_ratio: loraplus_lr_ratio.filter(|_| is_vector).unwrap_or(1.0),
        has_weight_decay: loraplus_lr_ratio.is_some() || is_decayed_by_name(&tensor.module),
        head,
    };
    // The vectors lie together, so that the optimizer updates them in few operations.
    let section = FIRST_SECTION + u32::from(is_vector);
    ParamSpec { name: tensor.name.clone(), shape: tensor.shape.clone(), section, hyperparameters }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weight_decay_spares_the_norms_that_transformers_recognizes_by_name() {
        for spared in ["model.norm", "model.layers.0.pre_feedforward_layernorm_2", "model.layers.0.self_attn.q_norm"] {
            assert!(!is_decayed_by_name(spared), "{spared}");
        }
        for decayed in ["backbone.norm_f", "model.embed_tokens", "lm_head", "model.layers.0.mlp.gate"] {
            assert!(is_decayed_by_name(decayed), "{decayed}");
        }
    }
}
