//! Gemma 4's norm over each head of attention's values, which has no weight.

use fthost_backend::{Buf, Device, Qkv, Result};

use crate::blocks::RmsNorm;

/// Where the values come from, and how they are normalised.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValueNormSpec {
    pub eps: f32,
    /// Whether the layer has no `v_proj`. The norm then reads the output of `k_proj`, before k's own norm and RoPE.
    pub reads_keys: bool,
}

/// The norm together with the activations of one forward.
#[derive(Clone, Copy)]
pub(super) struct NormedValues {
    norm: RmsNorm,
    reads_keys: bool,
    /// A copy of the norm's input, since a range of the projections' columns cannot be viewed by head.
    input: Buf, // [tokens, kv_width]
    pub output: Buf, // [tokens, kv_width]
}

impl NormedValues {
    /// Pushes the activations, and computes them from the output of the projections.
    pub fn forward(device: &mut Device, norm: RmsNorm, reads_keys: bool, projected: Qkv) -> Result<Self> {
        let source = if reads_keys { projected.k } else { projected.v };
        let input = device.push_like(source)?;
        device.copy(input, source)?;
        let output = norm.forward(device, input)?;
        Ok(Self { norm, reads_keys, input, output })
    }

    /// Turns `grads.v` into the gradient for the output of `v_proj`. Without that projection, it adds the result to
    /// `grads.k`, which must already be the gradient for the output of `k_proj`.
    pub fn backward(self, device: &mut Device, grads: Qkv) -> Result {
        device.scope(|device| {
            let grad = device.push_like(grads.v)?;
            device.copy(grad, grads.v)?;
            self.norm.backward_in_place(device, self.input, grad)?;
            if !self.reads_keys {
                return device.copy(grads.v, grad);
            }
            let key_grad = device.push_like(grads.k)?;
            device.copy(key_grad, grads.k)?;
            device.add(grad, key_grad)?;
            device.copy(grads.k, grad)
        })
    }
}
