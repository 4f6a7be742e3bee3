//! The norms of each head's queries and keys, which one operation applies together with RoPE.

use fthost_backend::{Buf, Device, QkNormRope, QkNorms, Result, chunk_ranges};

use crate::blocks::RmsNorm;
use crate::params::ParamBindings;

/// The number of tokens whose heads are copied together for the gradient of a norm's weight.
const CHUNK_TOKENS: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct QkNormPair {
    pub q: RmsNorm,
    pub k: RmsNorm,
}

impl QkNormPair {
    /// Describes the norms to the operation, with the weights that a pass computes with.
    pub fn bound(self, params: &ParamBindings) -> QkNorms {
        QkNorms { q: self.q.bound(params).of_head(), k: self.k.bound(params).of_head() }
    }

    /// Turns `grad` from the gradient for the output of `op` into that for its input, and adds to the gradients of the
    /// norms' weights if they are trained.
    pub fn backward(self, device: &mut Device, params: &ParamBindings, op: &QkNormRope, grad: Buf) -> Result {
        let norms = [self.q.bound(params), self.k.bound(params)];
        if !norms.iter().any(|norm| norm.is_trained()) {
            return device.qk_norm_rope_backward(op, grad);
        }
        // The weights need the gradient between the norms and the rotation, so the backward takes two steps.
        if op.rotation.is_some() || op.query_scale.is_some() {
            device.qk_norm_rope_backward(&QkNormRope { norms: None, ..*op }, grad)?;
        }
        let query_width = op.query_heads * op.head_dim;
        for (norm, columns) in norms.into_iter().zip([0..query_width, query_width..grad.cols()]) {
            if !norm.is_trained() || columns.is_empty() {
                continue;
            }
            for tokens in chunk_ranges(0..grad.rows(), CHUNK_TOKENS) {
                device.scope(|device| {
                    // A norm takes no strided buffers.
                    let x = device.push([tokens.len(), columns.len()], op.qk.dtype())?;
                    device.copy(x, op.qk.slice(tokens.clone()).columns(columns.clone()))?;
                    let dy = device.push(x.shape(), grad.dtype())?;
                    device.copy(dy, grad.slice(tokens).columns(columns.clone()))?;
                    norm.add_weight_grad(device, x, dy)
                })?;
            }
        }
        device.qk_norm_rope_backward(&QkNormRope { rotation: None, query_scale: None, ..*op }, grad)
    }
}
