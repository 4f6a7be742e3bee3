//! A backward takes the same input as its forward, and works out again whatever is cheap.
//! Blocks on the residual stream get its gradient in `dx`, and add their own share to it.

mod attention;
mod head;
mod linear;
mod mixer;
mod mlp;
mod norm;
mod projections;

pub(crate) use attention::{AttentionState, SelfAttention};
use fthost_backend::Buf;
pub(crate) use head::Head;
pub(crate) use linear::{Grad, Linear, Lora};
pub(crate) use mixer::{Mixer, MixerState};
pub(crate) use mlp::{Mlp, MlpState};
pub(crate) use norm::RmsNorm;
use projections::Projections;

/// What every layer shares during one pass over a batch.
pub(crate) struct Pass<'a> {
    pub row_lens: &'a [usize],
    pub positions: Buf,    // [tokens, 1]: each token's place in its row
    pub angles: Buf,       // [tokens, 2 · pairs]
    pub keys: Option<Buf>, // [tokens, 1], for dropout, which only training has
    pub mlp_chunk: usize,
}
