//! The checks of the operations of mixtures of experts.

use super::{Checked, all_contiguous, is_column, same_shape};
use crate::buf::refuse_frozen;
use crate::experts::expert_count;
use crate::{
    Backend, Buf, DType, ExpertOps, ExpertOrder, GroupedMatmul, GroupedWeightGrad, MAX_EXPERTS, MAX_TOP_K, Result,
    Routing,
};

/// Tells whether every buffer has a type that kernels can write.
fn are_activations(bufs: &[Buf]) -> bool {
    bufs.iter().all(|buf| matches!(buf.dtype, DType::F32 | DType::Bf16))
}

/// Tells whether `buf` has a u32 for each assignment, and whether u32 can number the assignments.
fn holds_assignments(buf: Buf) -> bool {
    buf.dtype == DType::U32 && (1..=MAX_TOP_K).contains(&buf.cols) && i32::try_from(buf.elements()).is_ok()
}

fn offsets_are_valid(offsets: Buf) -> bool {
    is_column(offsets, offsets.rows, DType::U32) && (1..=MAX_EXPERTS).contains(&expert_count(offsets))
}

/// `weights` are the routing weights, or their gradient.
fn routing_is_valid(op: &Routing, weights: Buf) -> bool {
    are_activations(&[op.logits])
        && holds_assignments(op.ids)
        && op.ids.rows == op.logits.rows
        && (op.top_k()..=MAX_EXPERTS).contains(&op.experts())
        && op.expert_scales.is_none_or(|scales| scales.shape() == [1, op.experts()] && scales.dtype != DType::U32)
        && weights.is(op.ids.shape(), DType::F32)
}

fn grouped_matmul_is_valid(op: &GroupedMatmul, out: Buf) -> bool {
    let experts = expert_count(op.offsets);
    let bias_is_valid =
        |bias: Buf| bias.shape() == [experts, out.cols] && matches!(bias.dtype, DType::F32 | DType::Bf16 | DType::F16);
    offsets_are_valid(op.offsets)
        && op.weights.buf.rows.is_multiple_of(experts)
        && op.weights.buf.dtype != DType::U32
        && op.weights_of(0).shape() == [op.x.cols, out.cols]
        && op.x.cols > 0
        && op.x.rows == out.rows
        && are_activations(&[op.x])
        && [op.x.dtype, DType::F32].contains(&out.dtype)
        && op.bias.is_none_or(bias_is_valid)
}

/// Tells whether `sorted` has a row for each assignment in `rows`.
fn is_sorted_by(sorted: Buf, rows: Buf) -> bool {
    holds_assignments(rows) && are_activations(&[sorted]) && sorted.rows == rows.elements()
}

fn row_gate_is_valid(out: Buf, x: Buf, gate: Buf) -> bool {
    same_shape(&[out, x])
        && all_contiguous(&[out, x])
        && gate.shape() == [x.rows, 1]
        && are_activations(&[out, x, gate])
}

impl<B: Backend> ExpertOps for Checked<B> {
    fn route(&mut self, op: &Routing, weights: Buf) -> Result {
        let mut reads = vec![op.logits];
        reads.extend(op.expert_scales);
        self.check("route", routing_is_valid(op, weights), &[op.ids, weights], &reads)?.route(op, weights)
    }

    fn route_backward(&mut self, op: &Routing, d_weights: Buf, d_logits: Buf) -> Result {
        let mut reads = vec![op.logits, op.ids, d_weights];
        reads.extend(op.expert_scales);
        let valid =
            routing_is_valid(op, d_weights) && same_shape(&[op.logits, d_logits]) && are_activations(&[d_logits]);
        self.check("route_backward", valid, &[d_logits], &reads)?.route_backward(op, d_weights, d_logits)
    }

    fn sort_by_expert(&mut self, ids: Buf, order: ExpertOrder) -> Result {
        let ExpertOrder { offsets, tokens, rows } = order;
        let valid = holds_assignments(ids)
            && offsets_are_valid(offsets)
            && is_column(tokens, ids.elements(), DType::U32)
            && rows.is(ids.shape(), DType::U32);
        self.check("sort_by_expert", valid, &[offsets, tokens, rows], &[ids])?.sort_by_expert(ids, order)
    }

    fn grouped_matmul(&mut self, op: &GroupedMatmul, out: Buf) -> Result {
        refuse_frozen("grouped_matmul", &[out])?;
        let mut reads = vec![op.offsets, op.x, op.weights.buf];
        reads.extend(op.bias);
        self.check_access("grouped_matmul", grouped_matmul_is_valid(op, out), &[out], &reads)?.grouped_matmul(op, out)
    }

    fn grouped_weight_grad(&mut self, op: &GroupedWeightGrad, grad: Buf) -> Result {
        let GroupedWeightGrad { offsets, dy, x, .. } = *op;
        let valid = offsets_are_valid(offsets)
            && are_activations(&[x])
            && dy.is([x.rows, dy.cols], x.dtype)
            && grad.is([expert_count(offsets) * dy.cols, x.cols], DType::F32);
        self.check_strided("grouped_weight_grad", valid, &[grad], &[offsets, dy, x])?.grouped_weight_grad(op, grad)
    }

    fn combine(&mut self, out: Buf, sorted: Buf, rows: Buf, weights: Option<Buf>, accumulate: bool) -> Result {
        let mut reads = vec![sorted, rows];
        reads.extend(weights);
        let valid = is_sorted_by(sorted, rows)
            && are_activations(&[out])
            && out.shape() == [rows.rows, sorted.cols]
            && weights.is_none_or(|weights| weights.is(rows.shape(), DType::F32));
        self.check("combine", valid, &[out], &reads)?.combine(out, sorted, rows, weights, accumulate)
    }

    fn weigh_backward(&mut self, grad: Buf, sorted: Buf, rows: Buf, weights: Buf, d_weights: Buf) -> Result {
        let valid = is_sorted_by(sorted, rows)
            && is_sorted_by(grad, rows)
            && grad.cols == sorted.cols
            && all_contiguous(&[rows, weights, d_weights])
            && [weights, d_weights].iter().all(|buf| buf.is(rows.shape(), DType::F32));
        self.check_strided("weigh_backward", valid, &[grad, d_weights], &[sorted, rows, weights])?
            .weigh_backward(grad, sorted, rows, weights, d_weights)
    }

    fn gate_rows(&mut self, out: Buf, x: Buf, gate: Buf, accumulate: bool) -> Result {
        self.check_strided("gate_rows", row_gate_is_valid(out, x, gate), &[out], &[x, gate])?
            .gate_rows(out, x, gate, accumulate)
    }

    fn gate_rows_backward(&mut self, x: Buf, gate: Buf, d_out: Buf) -> Result {
        self.check_strided("gate_rows_backward", row_gate_is_valid(d_out, x, gate), &[x, gate], &[d_out])?
            .gate_rows_backward(x, gate, d_out)
    }

    fn transpose(&mut self, out: Buf, x: Buf, accumulate: bool) -> Result {
        let valid = out.shape() == x.t().shape() && are_activations(&[out, x]);
        self.check("transpose", valid, &[out], &[x])?.transpose(out, x, accumulate)
    }
}
