//! Launches two kernels of `logits.cu`: cross-entropy with several targets, and the search for the likeliest tokens.

use super::gpu::{arguments, checked_cast};
use super::{Cuda, THREADS, WARP};
use crate::{MAX_IDS_PER_TOKEN, Result, SoftCrossEntropy, TopLogProbs};

impl Cuda {
    pub(super) fn launch_soft_cross_entropy(&mut self, op: &SoftCrossEntropy) -> Result {
        let logits = self.gpu.tensor(op.logits);
        let [targets, weights, log_probs] = [op.targets, op.weights, op.log_probs].map(|buf| self.gpu.address(buf));
        let count: u32 = checked_cast(op.targets.cols)?;
        let cap_or_zero = op.soft_cap.unwrap_or(0.0);
        self.launch_per_row_sharing(
            "soft_cross_entropy",
            op.logits.shape(),
            // A kernel's first launch fixes the most shared memory that it may have.
            MAX_IDS_PER_TOKEN * size_of::<f32>(),
            arguments![logits, targets, weights, log_probs, count, 1.0 / op.temperature, cap_or_zero],
        )
    }

    pub(super) fn launch_top_log_probs(&mut self, op: &TopLogProbs) -> Result {
        let logits = self.gpu.tensor(op.logits);
        let [ids, log_probs] = [op.ids, op.log_probs].map(|buf| self.gpu.address(buf));
        let count: u32 = checked_cast(op.ids.cols)?;
        let cap_or_zero = op.soft_cap.unwrap_or(0.0);
        self.launch_per_row_sharing(
            "top_log_probs",
            op.logits.shape(),
            THREADS / WARP * size_of::<u64>(),
            arguments![logits, ids, log_probs, count, 1.0 / op.temperature, cap_or_zero],
        )
    }
}
