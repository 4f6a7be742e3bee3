//! The building blocks of a model other than its mixers, each with its forward and its backward side by side.
//!
//! A backward takes the same input as its forward, and recomputes whatever is cheap. A block on the residual stream
//! writes its output without its input, which the next norm adds (see [`Residual`]). Its backward gets the stream's
//! gradient in `dx`, and adds its own share to it. To "push" is to allocate on the device's stack.

mod embedding;
pub(crate) mod experts;
mod feed_forward;
mod gemma_experts;
mod gemma_feed_forward;
mod head;
mod linear;
mod linear_modules;
#[cfg(test)]
mod linear_tests;
mod lm_head;
mod lora;
mod mlp;
mod mlp_block;
mod neftune;
mod norm;
mod pass;
mod per_layer_inputs;
mod residual;
mod rope;
mod rope_spec;
mod shared_kv;
mod value_head;

pub(crate) use embedding::{Embedding, TokenIds};
pub(crate) use feed_forward::{FeedForward, FeedForwardBackward, FeedForwardSpec};
pub(crate) use gemma_experts::GemmaExpertsSpec;
pub(crate) use gemma_feed_forward::GemmaFeedForwardSpec;
pub(crate) use head::{Head, HeadSpec};
pub(crate) use linear::{KeptLow, Linear, LinearContext};
pub(crate) use lm_head::LmHead;
pub(crate) use mlp::{MlpNames, MlpSpec};
pub(crate) use mlp_block::MlpBlockSpec;
pub(crate) use neftune::add_neftune_noise;
pub(crate) use norm::{BoundNorm, NormSpec, RmsNorm};
pub(crate) use pass::Pass;
pub(crate) use per_layer_inputs::{PerLayerEmbedding, PerLayerInputsSpec};
pub(crate) use residual::Residual;
pub(crate) use rope::{Rope, RopeTables};
pub(crate) use rope_spec::{Llama3Scaling, LongRope, QueryScaleSpec, RopeScaling, RopeSpec, Yarn};
pub(crate) use shared_kv::{KvSharing, SharedKv};
pub use value_head::{VALUE_HEAD_WEIGHTS, ValueHead};
