//! The end of every mixer's backward, which goes back through the projection of its input and the norm before that.

use fthost_backend::{Buf, Device, Result};

use crate::blocks::{KeptLow, Linear, Pass, RmsNorm};

/// The step linear(norm(x)) of a forward, with the low-rank activation that the forward kept.
pub(super) struct InputProjection<'a> {
    pub norm: RmsNorm,
    pub linear: &'a Linear,
    pub low: KeptLow,
}

impl InputProjection<'_> {
    /// Reads the gradient for the projection's output from `dys`, and adds to the gradients of its trained weights.
    /// It also adds the gradient for `x` to `dx`, if that is given.
    pub fn backward(self, device: &mut Device, pass: &Pass, x: Buf, dys: &[Buf], dx: Option<Buf>) -> Result {
        device.scope(|device| {
            let h = self.norm.bound(pass.linear.params).forward(device, x)?;
            let Some(dx) = dx else { return self.linear.backward(device, h, pass.linear, dys, self.low, None) };
            let dh = device.push_like(h)?;
            self.linear.backward(device, h, pass.linear, dys, self.low, Some(dh))?;
            self.norm.bound(pass.linear.params).backward_adding(device, x, dh, dx)
        })
    }
}
