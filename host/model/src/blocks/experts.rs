//! A feed-forward block that is a mixture of experts.

use super::feed_forward::FeedForward;
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertsSpec;

impl ExpertsSpec {
    pub fn load(&self, _: &mut Loader, _: &str, _: usize) -> fthost_types::Result<Box<dyn FeedForward>> {
        Err(fthost_types::Error::unsupported("this kind of layer is not supported"))
    }
}
