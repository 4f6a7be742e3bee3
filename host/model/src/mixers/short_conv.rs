//! LFM2's gated short convolution.

use super::interface::{Mixer, MixerSetup};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ShortConvSpec;

impl ShortConvSpec {
    pub(super) fn load(&self, _: &mut Loader, _: MixerSetup) -> fthost_types::Result<Box<dyn Mixer>> {
        Err(fthost_types::Error::unsupported("this kind of layer is not supported"))
    }
}
