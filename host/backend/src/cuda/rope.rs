//! Launches the kernels of `rope.cu`, which compute RoPE's angles and apply them to the queries and the keys.

use super::gpu::{Launch, Tensor, arguments, checked_cast};
use super::{Cuda, THREADS, WARP};
use crate::{Buf, HeadNorm, QkNormRope, QkNorms, Result, RopeAngles, RopeStyle, Rotation};

/// `rope.cu` declares the same layout.
#[repr(C)]
struct QkNormRopeArgs {
    qk: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    angles: Tensor,
    scale_positions: u64,
    scale_beta: f32,
    scale_period: u32,
    q_eps: f32,
    k_eps: f32,
    heads: u32,
    query_heads: u32,
    head_dim: u32,
    front_width: u32,
    has_norms: u32,
    style: u32,
}

/// Counts the threads that share a segment of a head. A thread holds eight values of each half of its segment.
fn lanes_for(segment_width: usize) -> usize {
    segment_width.div_ceil(16)
}

impl Cuda {
    pub(super) fn launch_rope_angles(&mut self, op: &RopeAngles, out: Buf) -> Result {
        let shape = [out.rows, op.frequencies.cols];
        let [out, frequencies] = self.tensors([out, op.frequencies]);
        let positions = self.gpu.address(op.positions);
        let table_of_token = op.table_of_token.map_or(0, |tables| self.gpu.address(tables));
        self.launch_elementwise(
            "rope_angles",
            shape,
            arguments![out, positions, frequencies, table_of_token, op.magnitude],
        )
    }

    /// Launches `kernel`, which is the forward or the backward, to write `out`.
    pub(super) fn launch_qk_norm_rope(&mut self, kernel: &'static str, op: &QkNormRope, out: Buf) -> Result {
        // The kernels do not read the buffers of a step that is left out, so any will do there.
        let unused = HeadNorm { weight: op.qk, eps: 0.0 };
        let norms = op.norms.unwrap_or(QkNorms { q: unused, k: unused });
        let heads = op.qk.cols / op.head_dim;
        let front_width = match op.rotation {
            Some(Rotation { angles, style: RopeStyle::RotateHalf }) => angles.cols,
            _ => op.head_dim,
        };
        let args = QkNormRopeArgs {
            qk: self.gpu.tensor(op.qk),
            q_weight: self.gpu.tensor(norms.q.weight),
            k_weight: self.gpu.tensor(norms.k.weight),
            angles: self.gpu.tensor(op.rotation.map_or(op.qk, |rotation| rotation.angles)),
            scale_positions: op.query_scale.map_or(0, |scale| self.gpu.address(scale.positions)),
            scale_beta: op.query_scale.map_or(0.0, |scale| scale.beta),
            scale_period: op.query_scale.map_or(0, |scale| scale.period),
            q_eps: norms.q.eps,
            k_eps: norms.k.eps,
            heads: checked_cast(heads)?,
            query_heads: checked_cast(op.query_heads)?,
            head_dim: checked_cast(op.head_dim)?,
            front_width: checked_cast(front_width)?,
            has_norms: u32::from(op.norms.is_some()),
            style: match op.rotation.map(|rotation| rotation.style) {
                None => 0,
                Some(RopeStyle::RotateHalf) => 1,
                Some(RopeStyle::Interleaved) => 2,
            },
        };
        let lanes_per_head = (lanes_for(front_width) + lanes_for(op.head_dim - front_width)).next_power_of_two();
        // A head that takes more than a warp has a block to itself, and sums through shared memory.
        let threads = if lanes_per_head > WARP { lanes_per_head } else { THREADS };
        let blocks = (out.rows * heads * lanes_per_head).div_ceil(threads);
        // The kernels number their threads in 32 bits.
        checked_cast::<u32>(blocks * threads)?;
        let launch = Launch { blocks: [blocks, 1], threads, shared_bytes: THREADS / WARP * size_of::<f32>() };
        let shape = [out.rows * heads, 8 * lanes_per_head].map(|len| len as u64);
        self.gpu.launch(kernel, launch, arguments![shape, args, self.gpu.tensor(out)])
    }
}
