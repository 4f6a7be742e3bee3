//! Brings offloaded layers back to the device, each while the one before it is in use.

use fthost_backend::{Device, Result};

use super::Model;
use crate::double_buffer::DoubleBuffer;
use crate::loader::LinearInfo;

impl Model {
    /// Calls `visit` on each module that may take LoRA, at a time when its weights are on the device.
    pub(crate) fn visit_linears(
        &self,
        device: &mut Device,
        mut visit: impl FnMut(&mut Device, &LinearInfo) -> Result,
    ) -> Result {
        let mut start = 0;
        for (index, &end) in self.linears_through_layer.iter().enumerate() {
            self.wait_and_prefetch(device, None, index, self.layer_after(index))?;
            self.linears[start..end].iter().try_for_each(|linear| visit(device, linear))?;
            start = end;
        }
        self.linears[start..].iter().try_for_each(|linear| visit(device, linear))
    }

    pub(super) fn layer_after(&self, index: usize) -> Option<usize> {
        (index + 1 < self.layers.len()).then_some(index + 1)
    }

    /// Waits until all that was offloaded of layer `index` is on the device, and starts to prefetch layer `next`.
    pub(super) fn wait_and_prefetch(
        &self,
        device: &mut Device,
        input_buffers: Option<&DoubleBuffer>,
        index: usize,
        next: Option<usize>,
    ) -> Result {
        self.prefetch(device, input_buffers, index)?;
        device.wait_transfers()?;
        if let Some(next) = next {
            self.prefetch(device, input_buffers, next)?;
        }
        Ok(())
    }

    fn prefetch(&self, device: &mut Device, input_buffers: Option<&DoubleBuffer>, index: usize) -> Result {
        if let Some(buffers) = &self.weight_buffers {
            buffers.prefetch(device, index)?;
        }
        if let Some(buffers) = input_buffers {
            buffers.prefetch(device, index)?;
        }
        Ok(())
    }
}
