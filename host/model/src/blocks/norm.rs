use fthost_backend::{Buf, DType, Device, Result};

use crate::loader::Loader;

/// y = x / √(mean(x²) + eps) · weight, over each run of `weight`'s width: a token, a head or a group.
pub(crate) struct RmsNorm {
    weight: Buf, // [groups, width]
    eps: f32,
    activations: DType,
}

impl RmsNorm {
    pub fn load(loader: &mut Loader, name: &str, width: usize, eps: f32) -> fthost_types::Result<Self> {
        Ok(Self {
            weight: loader.vector(&format!("{name}.weight"), width)?,
            eps,
            activations: loader.storage.activations,
        })
    }

    /// Normalises each of so many parts of a token by itself.
    pub fn in_groups(self, groups: usize) -> Self {
        Self { weight: self.weight.with_cols(self.weight.cols() / groups), ..self }
    }

    /// Pushes the result.
    pub fn forward(&self, device: &mut Device, x: Buf) -> Result<Buf> {
        let y = device.push(x.shape(), self.activations)?;
        let [rows_y, rows_x] = [y, x].map(|buf| buf.with_cols(self.weight.cols()));
        device.rms_norm(rows_y, rows_x, self.weight, self.eps)?;
        Ok(y)
    }

    /// Turns the gradient for y into the gradient for `x`, in place.
    pub fn backward_in_place(&self, device: &mut Device, x: Buf, grad: Buf) -> Result {
        let [grad, x] = [grad, x].map(|buf| buf.with_cols(self.weight.cols()));
        device.rms_norm_backward(grad, grad, x, self.weight, self.eps, false)
    }

    pub fn backward_adding(&self, device: &mut Device, x: Buf, dy: Buf, dx: Buf) -> Result {
        device.rms_norm_backward(dx, dy, x, self.weight, self.eps, true)
    }
}
