//! Gemma's feed-forward block.

use super::feed_forward::FeedForward;
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GemmaFeedForwardSpec;

impl GemmaFeedForwardSpec {
    pub fn load(&self, _: &mut Loader, _: &str, _: usize) -> fthost_types::Result<Box<dyn FeedForward>> {
        Err(fthost_types::Error::unsupported("this kind of layer is not supported"))
    }
}
