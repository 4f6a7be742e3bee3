//! The work of the operations of mixtures of experts.

use super::DryRun;
use crate::buf::refuse_frozen;
use crate::experts::expert_count;
use crate::{Buf, ExpertOps, ExpertOrder, GroupedMatmul, GroupedWeightGrad, Result, Routing};

impl ExpertOps for DryRun {
    fn route(&mut self, op: &Routing, weights: Buf) -> Result {
        refuse_frozen("route", &[op.ids, weights])?;
        self.count_elementwise(op.logits)
    }

    fn route_backward(&mut self, _: &Routing, _: Buf, d_logits: Buf) -> Result {
        refuse_frozen("route_backward", &[d_logits])?;
        self.count_elementwise(d_logits)
    }

    fn sort_by_expert(&mut self, ids: Buf, order: ExpertOrder) -> Result {
        refuse_frozen("sort_by_expert", &[order.offsets, order.tokens, order.rows])?;
        self.count_elementwise(ids)
    }

    fn grouped_matmul(&mut self, op: &GroupedMatmul, out: Buf) -> Result {
        refuse_frozen("grouped_matmul", &[out])?;
        // Each row meets one matrix. In the worst case, every expert that can have a row has its matrix fetched.
        let matrix = (op.x.cols * out.cols) as f64;
        let fetched = expert_count(op.offsets).min(out.rows) as f64;
        self.work += matrix * (out.rows as f64 + fetched * self.costs.weight);
        self.count_elementwise(out)
    }

    fn grouped_weight_grad(&mut self, op: &GroupedWeightGrad, grad: Buf) -> Result {
        refuse_frozen("grouped_weight_grad", &[grad])?;
        self.work += op.dy.elements() as f64 * op.x.cols as f64;
        self.work += self.costs.element * (op.dy.elements() + op.x.elements()) as f64;
        self.count_elementwise(grad)
    }

    fn combine(&mut self, out: Buf, sorted: Buf, _: Buf, _: Option<Buf>, _: bool) -> Result {
        refuse_frozen("combine", &[out])?;
        self.count_elementwise(sorted)
    }

    fn weigh_backward(&mut self, grad: Buf, _: Buf, _: Buf, _: Buf, d_weights: Buf) -> Result {
        refuse_frozen("weigh_backward", &[grad, d_weights])?;
        self.count_elementwise(grad)
    }

    fn gate_rows(&mut self, out: Buf, _: Buf, _: Buf, _: bool) -> Result {
        refuse_frozen("gate_rows", &[out])?;
        self.count_elementwise(out)
    }

    fn gate_rows_backward(&mut self, x: Buf, gate: Buf, _: Buf) -> Result {
        refuse_frozen("gate_rows_backward", &[x, gate])?;
        self.count_elementwise(x)
    }

    fn transpose(&mut self, out: Buf, _: Buf, _: bool) -> Result {
        refuse_frozen("transpose", &[out])?;
        self.count_elementwise(out)
    }
}
