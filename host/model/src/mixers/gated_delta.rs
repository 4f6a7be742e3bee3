//! Gated DeltaNet.

use super::interface::{Mixer, MixerSetup};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedDeltaSpec;

impl GatedDeltaSpec {
    pub(super) fn load(&self, _: &mut Loader, _: MixerSetup) -> fthost_types::Result<Box<dyn Mixer>> {
        Err(fthost_types::Error::unsupported("this kind of layer is not supported"))
    }
}
