//! Gemma 4's norm over each head of attention's values, which has no weight.

use fthost_backend::{Buf, Device, QkNormRope, QkNorms, Qkv, Result};

use crate::blocks::BoundNorm;

/// Where the values come from, and how they are normalised.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ValueNormSpec {
    pub eps: f32,
    /// Whether the layer has no `v_proj`. The norm then reads the output of `k_proj`, before k's own norm and RoPE.
    pub reads_keys: bool,
}

/// The norm of one forward's values.
#[derive(Clone, Copy)]
pub(super) struct ValueNorm {
    /// The operation for the norms of q and k is the one that takes the heads in a range of a matrix's columns.
    op: QkNormRope,
    reads_keys: bool,
}

impl ValueNorm {
    /// `projected` is the output of the projections, which must stay as it is until the backward.
    pub fn new(norm: BoundNorm, reads_keys: bool, projected: Qkv) -> Self {
        let norm = norm.of_head();
        let op = QkNormRope {
            qk: if reads_keys { projected.k } else { projected.v },
            query_heads: 0,
            head_dim: norm.weight.cols(),
            norms: Some(QkNorms { q: norm, k: norm }),
            rotation: None,
            query_scale: None,
        };
        Self { op, reads_keys }
    }

    /// Pushes the values.
    pub fn forward(&self, device: &mut Device) -> Result<Buf> {
        let values = device.push_like(self.op.qk)?;
        device.qk_norm_rope(&self.op, values)?;
        Ok(values)
    }

    /// Turns `grads.v` into the gradient for the output of `v_proj`. Without that projection, it adds the result to
    /// `grads.k`, which must already be the gradient for the output of `k_proj`.
    pub fn backward(&self, device: &mut Device, grads: Qkv) -> Result {
        device.qk_norm_rope_backward(&self.op, grads.v)?;
        if !self.reads_keys {
            return Ok(());
        }
        // Both gradients are strided, so they are summed in copies.
        device.scope(|device| {
            let sum = device.push_like(grads.k)?;
            let through_values = device.push_like(grads.v)?;
            device.copy(sum, grads.k)?;
            device.copy(through_values, grads.v)?;
            device.add(sum, through_values)?;
            device.copy(grads.k, sum)
        })
    }
}
