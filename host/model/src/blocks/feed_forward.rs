//! What a layer needs from its feed-forward block, whatever its kind.

use fthost_backend::{Buf, Device, Result};

use super::experts::ExpertsSpec;
use super::gemma_feed_forward::GemmaFeedForwardSpec;
use super::mlp_block::MlpBlockSpec;
use super::pass::Pass;
use super::residual::Residual;
use crate::loader::Loader;

/// The kind of a layer's feed-forward block, with its settings.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FeedForwardSpec {
    Mlp(MlpBlockSpec),
    Experts(ExpertsSpec),
    Gemma(GemmaFeedForwardSpec),
}

impl FeedForwardSpec {
    /// Loads the block as a part of the layer called `layer`.
    pub fn load(
        &self,
        loader: &mut Loader,
        layer: &str,
        hidden_size: usize,
    ) -> fthost_types::Result<Box<dyn FeedForward>> {
        match self {
            Self::Mlp(spec) => spec.load(loader, layer, hidden_size),
            Self::Experts(spec) => spec.load(loader, layer, hidden_size),
            Self::Gemma(spec) => spec.load(loader, layer, hidden_size),
        }
    }
}

/// A block on the residual stream in which each token is computed by itself.
pub(crate) trait FeedForward: Send {
    /// Completes `x`, and writes `y`. It leaves nothing on the stack.
    fn forward(&self, device: &mut Device, pass: &Pass, x: Residual, y: Buf) -> Result;

    /// Works like [`Self::forward`], and leaves the activations that the backward needs on the stack.
    fn forward_keeping(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Residual,
        y: Buf,
    ) -> Result<Box<dyn FeedForwardBackward + '_>>;

    /// Returns a backward that recomputes the activations, a chunk of tokens at a time.
    fn recomputing(&self) -> Box<dyn FeedForwardBackward + '_>;
}

/// A feed-forward block together with what its forward kept, if it kept anything.
pub(crate) trait FeedForwardBackward {
    /// Completes `x`, reads the gradient for y from `dx`, and adds the block's share to it. It also adds to the
    /// gradients of the trained weights. It may overwrite the activations.
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Residual, dx: Buf) -> Result;
}
