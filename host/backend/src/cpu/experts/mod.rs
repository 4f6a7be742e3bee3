//! The operations of mixtures of experts. This file hands each one to a kernel.

mod products;
mod routing;
mod rows;
pub(super) mod streamed;

use super::Cpu;
use crate::{Buf, ExpertOps, ExpertOrder, GroupedMatmul, GroupedWeightGrad, Result, Routing};

impl ExpertOps for Cpu {
    fn route(&mut self, op: &Routing, weights: Buf) -> Result {
        let (pool, [ids, weights], inputs) = self.begin([routing::as_words(op.ids), weights]);
        routing::route(pool, &inputs, op, ids, weights);
        Ok(())
    }

    fn route_backward(&mut self, op: &Routing, d_weights: Buf, d_logits: Buf) -> Result {
        let (pool, [d_logits], inputs) = self.begin([d_logits]);
        routing::route_backward(pool, &inputs, op, inputs.view(d_weights), d_logits);
        Ok(())
    }

    fn sort_by_expert(&mut self, ids: Buf, order: ExpertOrder) -> Result {
        let outputs = [order.offsets, order.tokens, order.rows].map(routing::as_words);
        let (_, [offsets, tokens, rows], inputs) = self.begin(outputs);
        routing::sort_by_expert(inputs.view(ids), offsets, tokens, rows);
        Ok(())
    }

    fn grouped_matmul(&mut self, op: &GroupedMatmul, out: Buf) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        products::grouped_matmul(pool, &inputs, op, out);
        Ok(())
    }

    fn grouped_weight_grad(&mut self, op: &GroupedWeightGrad, grad: Buf) -> Result {
        let (pool, [grad], inputs) = self.begin([grad]);
        products::grouped_weight_grad(pool, &inputs, op, grad);
        Ok(())
    }

    fn combine(&mut self, out: Buf, sorted: Buf, rows: Buf, weights: Option<Buf>, accumulate: bool) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        let weights = weights.map(|weights| inputs.view(weights));
        rows::combine(pool, out, inputs.view(sorted), inputs.view(rows), weights, accumulate);
        Ok(())
    }

    fn weigh_backward(&mut self, grad: Buf, sorted: Buf, rows: Buf, weights: Buf, d_weights: Buf) -> Result {
        let (pool, [d_weights], inputs) = self.begin([d_weights]);
        rows::assignment_dots(pool, d_weights, inputs.view(grad), inputs.view(sorted), inputs.view(rows));
        let (pool, [grad], inputs) = self.begin([grad]);
        rows::weigh(pool, grad, inputs.view(rows), inputs.view(weights));
        Ok(())
    }

    fn gate_rows(&mut self, out: Buf, x: Buf, gate: Buf, accumulate: bool) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        rows::gate_rows(pool, out, inputs.view(x), inputs.view(gate), accumulate);
        Ok(())
    }

    fn gate_rows_backward(&mut self, x: Buf, gate: Buf, d_out: Buf) -> Result {
        let (pool, [x, gate], inputs) = self.begin([x, gate]);
        rows::gate_rows_backward(pool, x, gate, inputs.view(d_out));
        Ok(())
    }

    fn transpose(&mut self, out: Buf, x: Buf, accumulate: bool) -> Result {
        let (pool, [out], inputs) = self.begin([out]);
        rows::transpose(pool, out, inputs.view(x), accumulate);
        Ok(())
    }
}
