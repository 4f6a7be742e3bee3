//! A backward takes the same input as its forward, and works out again whatever is cheap.
//! Blocks on the residual stream get its gradient in `dx`, and add their own share to it.

mod attention;
mod head;
mod linear;
mod mamba2;
mod mlp;
mod norm;
mod projections;

pub(crate) use attention::{AttentionActivations, SelfAttention};
use fthost_backend::Buf;
pub(crate) use head::Head;
pub(crate) use linear::{Grad, Linear, LinearContext};
pub(crate) use mamba2::{Mamba2Activations, Mamba2Mixer};
pub(crate) use mlp::{Mlp, MlpActivations};
pub(crate) use norm::RmsNorm;
use projections::Projections;

/// What every layer shares during one pass over a batch.
#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub row_lens: &'a [usize],
    pub positions: Buf, // [tokens, 1]: each token's place in its row
    pub angles: Buf,    // [tokens, 2 · pairs]
    pub linear: LinearContext<'a>,
    pub mlp_chunk: usize,
    /// While sampling: this layer's part of the cache, and where the tokens belong in it.
    pub cache: Option<([Buf; 2], &'a SlotMapping)>,
}

/// Where a batch's tokens go in a cache, and what they need from it. Each buffer is of u32.
pub(crate) struct SlotMapping {
    /// For attention: each token's slot and, unless the batch is of whole prompts, `CachedAttention::spans`.
    pub slots: Buf,
    pub spans: Option<Buf>,
    /// For Mamba-2: the tokens that the convolution will need again, and their slots.
    pub tails: [Buf; 2],
    /// Unless the batch is of whole prompts: the slots that each token's convolution covers, their places
    /// in that window, and the index of each window's last.
    pub windows: Option<[Buf; 3]>,
    /// The `runs` of `Backend::recur`, and the states that then become copies of others, as `[from, to]`.
    pub runs: Buf,
    pub copies: Vec<[usize; 2]>,
}
