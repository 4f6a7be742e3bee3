//! The checks of the operations of the gated delta rule.

use super::{Checked, all_contiguous, same_shape};
use crate::{Backend, Buf, DType, DeltaOps, DeltaRule, DeltaScan, Result};

impl<B: Backend> DeltaOps for Checked<B> {
    fn delta_scan(&mut self, op: &DeltaScan, out: Buf) -> Result {
        let reads = [&op.rule.inputs()[..], &[op.positions]].concat();
        let writes = [out, op.checkpoints, op.scratch];
        self.check_strided("delta_scan", op.is_valid(out), &writes, &reads)?.delta_scan(op, out)
    }

    fn delta_scan_backward(&mut self, op: &DeltaScan, d_out: Buf, d_qkv: Buf, d_gates: Buf) -> Result {
        let valid = op.is_valid(d_out)
            && same_shape(&[op.rule.qkv, d_qkv])
            && same_shape(&[op.rule.gates, d_gates])
            && d_qkv.is_contiguous();
        let reads = [&op.rule.inputs()[..], &[op.positions, op.checkpoints, d_out]].concat();
        let inner = self.check_strided("delta_scan_backward", valid, &[d_qkv, d_gates, op.scratch], &reads)?;
        inner.delta_scan_backward(op, d_out, d_qkv, d_gates)
    }

    fn delta_scan_cached(&mut self, rule: &DeltaRule, runs: Buf, states: Buf, out: Buf) -> Result {
        let valid = rule.is_valid(out)
            && runs.is([runs.rows, 3], DType::U32)
            && states.is([states.rows, rule.shape.state_len()], DType::F32)
            && all_contiguous(&[runs, states]);
        let reads = [&rule.inputs()[..], &[runs]].concat();
        let inner = self.check_strided("delta_scan_cached", valid, &[states, out], &reads)?;
        inner.delta_scan_cached(rule, runs, states, out)
    }
}
