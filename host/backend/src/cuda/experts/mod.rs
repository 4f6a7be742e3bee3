//! Launches the kernels of mixtures of experts. Each operation is one launch, whatever the number of experts.

mod products;
mod self_test;

use super::gpu::{Launch, Tensor, arguments, checked_cast};
use super::self_test::SelfTest;
use super::{Cuda, THREADS, WARP};
use crate::experts::expert_count;
use crate::{Buf, DType, ExpertOps, ExpertOrder, GroupedMatmul, GroupedWeightGrad, Result, Routing};

/// The threads in a block of `sort_by_expert`. `expert_routing.cu` has the same constant.
const SORT_THREADS: usize = 256;
/// The side of the square that a block of `transpose` moves. `expert_rows.cu` has the same constant.
const SQUARE_SIDE: usize = 32;

/// `expert_routing.cu` declares the same layout.
#[repr(C)]
struct RoutingArgs {
    logits: Tensor,
    expert_scales: Tensor,
    ids: u64,
    experts: u32,
    top_k: u32,
    renormalize: u32,
}

/// Returns the launch that gives a warp to each token.
fn warp_per_token(op: &Routing) -> Launch {
    Launch { blocks: [op.logits.rows, 1], threads: WARP, shared_bytes: 0 }
}

impl Cuda {
    fn routing_args(&self, op: &Routing) -> Result<RoutingArgs> {
        Ok(RoutingArgs {
            logits: self.gpu.tensor(op.logits),
            expert_scales: self.tensor_or_null(op.expert_scales),
            ids: self.gpu.address(op.ids),
            experts: checked_cast(op.experts())?,
            top_k: checked_cast(op.top_k())?,
            renormalize: op.renormalize.into(),
        })
    }
}

impl ExpertOps for Cuda {
    fn route(&mut self, op: &Routing, weights: Buf) -> Result {
        self.gpu.launch("route", warp_per_token(op), arguments![self.routing_args(op)?, self.gpu.address(weights)])
    }

    fn route_backward(&mut self, op: &Routing, d_weights: Buf, d_logits: Buf) -> Result {
        self.gpu.launch(
            "route_backward",
            warp_per_token(op),
            arguments![self.routing_args(op)?, self.gpu.address(d_weights), self.gpu.tensor(d_logits)],
        )
    }

    fn sort_by_expert(&mut self, ids: Buf, order: ExpertOrder) -> Result {
        let shared_bytes = 2 * SORT_THREADS / WARP * size_of::<u32>();
        let launch = Launch { blocks: [expert_count(order.offsets), 1], threads: SORT_THREADS, shared_bytes };
        let count = checked_cast::<u32>(ids.elements())?;
        let top_k = checked_cast::<u32>(ids.cols)?;
        let [ids, offsets, tokens, rows] =
            [ids, order.offsets, order.tokens, order.rows].map(|buf| self.gpu.address(buf));
        self.gpu.launch("sort_by_expert", launch, arguments![ids, count, top_k, offsets, tokens, rows])
    }

    fn grouped_matmul(&mut self, op: &GroupedMatmul, out: Buf) -> Result {
        let self_test = SelfTest::GroupedMatmul { weights: op.weights.buf.dtype };
        let uses_tensor_cores = op.x.dtype == DType::Bf16 && self.passes(self_test)?;
        let kernels = if uses_tensor_cores { products::tensor_core_kernels(op, out) } else { products::PLAIN };
        self.launch_grouped_matmul(kernels, op, out)
    }

    fn grouped_weight_grad(&mut self, op: &GroupedWeightGrad, grad: Buf) -> Result {
        let uses_tensor_cores = op.x.dtype == DType::Bf16 && self.passes(SelfTest::GroupedWeightGrad)?;
        let kernel = if uses_tensor_cores { products::TENSOR_CORE_GRADIENT } else { products::PLAIN_GRADIENT };
        self.launch_grouped_weight_grad(kernel, op, grad)
    }

    fn combine(&mut self, out: Buf, sorted: Buf, rows: Buf, weights: Option<Buf>, accumulate: bool) -> Result {
        let shape = out.shape();
        let top_k = checked_cast::<u32>(rows.cols)?;
        let [out, sorted] = self.tensors([out, sorted]);
        let rows = self.gpu.address(rows);
        let weights = weights.map_or(0, |weights| self.gpu.address(weights));
        self.launch_elementwise("combine", shape, arguments![out, sorted, rows, weights, top_k, u32::from(accumulate)])
    }

    fn weigh_backward(&mut self, grad: Buf, sorted: Buf, rows: Buf, weights: Buf, d_weights: Buf) -> Result {
        let shape = grad.shape();
        let [grad, sorted] = self.tensors([grad, sorted]);
        let [rows, weights, d_weights] = [rows, weights, d_weights].map(|buf| self.gpu.address(buf));
        self.launch_per_row("weigh_backward", shape, arguments![grad, sorted, rows, weights, d_weights])
    }

    fn gate_rows(&mut self, out: Buf, x: Buf, gate: Buf, accumulate: bool) -> Result {
        let shape = x.shape();
        let [out, x, gate] = self.tensors([out, x, gate]);
        self.launch_elementwise("gate_rows", shape, arguments![out, x, gate, u32::from(accumulate)])
    }

    fn gate_rows_backward(&mut self, x: Buf, gate: Buf, d_out: Buf) -> Result {
        let shape = x.shape();
        let [x, gate, d_out] = self.tensors([x, gate, d_out]);
        self.launch_per_row("gate_rows_backward", shape, arguments![x, gate, d_out])
    }

    fn transpose(&mut self, out: Buf, x: Buf, accumulate: bool) -> Result {
        let launch = Launch {
            blocks: [x.rows.div_ceil(SQUARE_SIDE) * x.cols.div_ceil(SQUARE_SIDE), 1],
            threads: THREADS,
            shared_bytes: SQUARE_SIDE * (SQUARE_SIDE + 1) * size_of::<f32>(),
        };
        let shape = x.shape().map(|len| len as u64);
        let [out, x] = self.tensors([out, x]);
        self.gpu.launch("transpose", launch, arguments![shape, out, x, u32::from(accumulate)])
    }
}
