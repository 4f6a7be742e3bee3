//! Launches the kernels of `rope.cu` that norm and rotate the heads of the queries and the keys.

use super::Cuda;
use super::gpu::{Tensor, arguments, checked_cast};
use crate::{Buf, HeadNorm, QkNormRope, QkNorms, Result, RopeStyle};

/// `rope.cu` declares the same layout.
#[repr(C)]
struct QkNormRopeArgs {
    qk: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    angles: Tensor,
    q_eps: f32,
    k_eps: f32,
    heads: u32,
    query_heads: u32,
    head_dim: u32,
    has_norms: u32,
    style: u32,
}

impl Cuda {
    /// Launches `kernel`, which is the forward or the backward, to write `out`.
    pub(super) fn launch_qk_norm_rope(&mut self, kernel: &'static str, op: &QkNormRope, out: Buf) -> Result {
        // The kernels do not read the buffers of a step that is left out, so any will do there.
        let unused = HeadNorm { weight: op.qk, eps: 0.0 };
        let norms = op.norms.unwrap_or(QkNorms { q: unused, k: unused });
        let heads = op.qk.cols / op.head_dim;
        let args = QkNormRopeArgs {
            qk: self.gpu.tensor(op.qk),
            q_weight: self.gpu.tensor(norms.q.weight),
            k_weight: self.gpu.tensor(norms.k.weight),
            angles: self.gpu.tensor(op.rotation.map_or(op.qk, |rotation| rotation.angles)),
            q_eps: norms.q.eps,
            k_eps: norms.k.eps,
            heads: checked_cast(heads)?,
            query_heads: checked_cast(op.query_heads)?,
            head_dim: checked_cast(op.head_dim)?,
            has_norms: u32::from(op.norms.is_some()),
            style: match op.rotation.map(|rotation| rotation.style) {
                None => 0,
                Some(RopeStyle::RotateHalf) => 1,
                Some(RopeStyle::Interleaved) => 2,
            },
        };
        // A thread holds eight values of each half of a head.
        let lanes_per_head = op.head_dim.div_ceil(16).next_power_of_two();
        self.launch_elementwise(kernel, [out.rows * heads, 8 * lanes_per_head], arguments![args, self.gpu.tensor(out)])
    }
}
