//! The gated delta rule on the CPU. `crate::delta` has the formulas.
//!
//! A task of the chunked scan takes one key head with its value heads, through all the chunks. So it computes Q·Kᵀ and
//! K·Kᵀ once for those heads, and owns the gradients for q and k.

mod backward;
mod cached;
mod chunk;
mod forward;
mod inputs;
mod saved;

use self::chunk::ChunkedScan;
use self::inputs::RuleInputs;
use super::Cpu;
use crate::{Buf, DeltaOps, DeltaRule, DeltaScan, Result};

impl DeltaOps for Cpu {
    fn delta_scan(&mut self, op: &DeltaScan, out: Buf) -> Result {
        let (pool, [out, checkpoints], inputs) = self.begin([out, op.checkpoints]);
        ChunkedScan::new(&pool, &inputs, op).forward(pool, out, checkpoints);
        Ok(())
    }

    fn delta_scan_backward(&mut self, op: &DeltaScan, d_out: Buf, d_qkv: Buf, d_gates: Buf) -> Result {
        let (pool, [d_qkv, d_gates, scratch], inputs) = self.begin([d_qkv, d_gates, op.scratch]);
        let outputs = backward::Outputs { d_qkv, d_gates, scratch };
        ChunkedScan::new(&pool, &inputs, op).backward(pool, inputs.view(op.checkpoints), inputs.view(d_out), outputs);
        Ok(())
    }

    fn delta_scan_cached(&mut self, rule: &DeltaRule, runs: Buf, states: Buf, out: Buf) -> Result {
        let (pool, [states, out], inputs) = self.begin([states, out]);
        cached::scan(pool, &RuleInputs::new(&inputs, rule), inputs.view(runs), states, out);
        Ok(())
    }
}
