//! The work of the gated delta rule.

use super::DryRun;
use crate::buf::refuse_frozen;
use crate::delta::CHUNK;
use crate::{Buf, DeltaOps, DeltaRule, DeltaScan, Result};

impl DryRun {
    /// Counts `matmuls` GEMMs with a state for each chunk, and as many within the chunk.
    fn count_delta_scan(&mut self, rule: &DeltaRule, matmuls: f64) -> Result {
        let values = (rule.qkv.rows * rule.shape.value_width()) as f64;
        self.work += matmuls * values * (rule.shape.key_dim + CHUNK) as f64;
        self.count_elementwise(rule.qkv)
    }
}

impl DeltaOps for DryRun {
    fn delta_scan(&mut self, op: &DeltaScan, out: Buf) -> Result {
        refuse_frozen("delta_scan", &[out, op.checkpoints, op.scratch])?;
        self.count_delta_scan(&op.rule, 3.0)
    }

    fn delta_scan_backward(&mut self, op: &DeltaScan, _: Buf, d_qkv: Buf, d_gates: Buf) -> Result {
        refuse_frozen("delta_scan_backward", &[d_qkv, d_gates, op.scratch])?;
        self.count_delta_scan(&op.rule, 8.0)
    }

    fn delta_scan_cached(&mut self, rule: &DeltaRule, _: Buf, states: Buf, out: Buf) -> Result {
        refuse_frozen("delta_scan_cached", &[states, out])?;
        self.count_delta_scan(rule, 3.0)
    }
}
