//! The backend that the planner runs a model on, to learn its memory and its work without computing anything.

mod delta;
mod dora;
mod experts;

use crate::buf::refuse_frozen;
use crate::scan::CHUNK;
use crate::{
    Activation, AdamW, Attention, Backend, Buf, CachedAttention, Conv, CrossEntropy, Device, Direction, Dropout, Fill,
    Layout, OffloadSlot, Operand, QkNormRope, Qkv, Result, RopeAngles, SampleTokens, Scan, Sink, SoftCrossEntropy,
    TopLogProbs, UniformNoise,
};

/// The costs of what is not a multiply-add, in multiply-adds. They only rank plans.
#[derive(Clone, Copy)]
pub struct Costs {
    /// The cost of starting an operation.
    operation: f64,
    /// The cost of reading and writing one element of an activation.
    element: f64,
    /// The cost of fetching one weight. It is why few tokens at a time are slow.
    weight: f64,
    /// The cost of moving one byte to or from the offload store.
    transfer: f64,
}

impl Costs {
    pub const CPU: Self = Self { operation: 2e5, element: 16.0, weight: 56.0, transfer: 50.0 };
    /// These follow from a GPU's published rates: 2e14 multiply-adds and 2e12 bytes a second, 5 µs a launch, and 2.5e10
    /// bytes a second over PCIe.
    pub const CUDA: Self = Self { operation: 1e9, element: 400.0, weight: 200.0, transfer: 8000.0 };
}

/// A backend that does no arithmetic and holds no memory. Running real code on it gives that
/// code's exact arena size, from [`Device::take_peak`], and an estimate of its work.
pub struct DryRun {
    costs: Costs,
    work: f64,
    /// The value that `work` will have when the transfers so far have ended.
    transferred_at: f64,
    frozen_is_sealed: bool,
}

impl DryRun {
    pub fn device(costs: Costs) -> Device<Self> {
        Device::new(Layout::UNBOUNDED, Self { costs, work: 0.0, transferred_at: 0.0, frozen_is_sealed: false })
    }

    /// Returns the work since the last call, in multiply-adds.
    pub fn take_work(&mut self) -> f64 {
        self.transferred_at = 0.0;
        std::mem::take(&mut self.work)
    }

    /// Counts one operation that reads and writes each element of `buf`.
    fn count_elementwise(&mut self, buf: Buf) -> Result {
        self.work += self.costs.operation + self.costs.element * buf.elements() as f64;
        Ok(())
    }

    /// Counts `matmuls` GEMMs over the pairs of tokens that the mask leaves.
    fn count_attention(&mut self, op: &Attention, matmuls: f64) -> Result {
        let seen = |len: usize| (len / 2).min(op.window.unwrap_or(len));
        let pairs: f64 = op.row_lens.iter().map(|&len| len as f64 * seen(len) as f64).sum();
        self.work += matmuls * pairs * op.out.cols as f64;
        self.count_elementwise(op.out)
    }

    /// Counts `matmuls` GEMMs for each chunk of a scan.
    fn count_scan(&mut self, op: &Scan, matmuls: f64) -> Result {
        self.work += matmuls * (op.xbc.rows * op.shape.inner()) as f64 * (op.shape.state + CHUNK / 2) as f64;
        self.count_elementwise(op.xbc)
    }
}

impl Backend for DryRun {
    fn refuse_frozen_uploads(&mut self) {
        self.frozen_is_sealed = true;
    }

    fn upload(&mut self, buf: Buf, _: Fill) -> Result {
        if self.frozen_is_sealed {
            refuse_frozen("upload", &[buf])?;
        }
        Ok(())
    }

    fn download(&mut self, _: Buf, _: Sink) -> Result {
        Ok(())
    }

    fn transfer(&mut self, _: Buf, slot: OffloadSlot, _: Direction) -> Result {
        self.transferred_at = self.transferred_at.max(self.work) + self.costs.transfer * slot.len as f64;
        Ok(())
    }

    fn wait_transfers(&mut self) -> Result {
        self.work = self.work.max(self.transferred_at);
        Ok(())
    }

    fn zero(&mut self, buf: Buf) -> Result {
        refuse_frozen("zero", &[buf])?;
        self.count_elementwise(buf)
    }

    fn copy(&mut self, out: Buf, _: Buf) -> Result {
        refuse_frozen("copy", &[out])?;
        self.count_elementwise(out)
    }

    fn copy_many(&mut self, pairs: &[(Buf, Buf)]) -> Result {
        self.work += self.costs.operation;
        for (out, _) in pairs {
            refuse_frozen("copy_many", &[*out])?;
            self.work += self.costs.element * out.elements() as f64;
        }
        Ok(())
    }

    fn add(&mut self, out: Buf, _: Buf) -> Result {
        refuse_frozen("add", &[out])?;
        self.count_elementwise(out)
    }

    fn scale(&mut self, x: Buf, _: f32) -> Result {
        refuse_frozen("scale", &[x])?;
        self.count_elementwise(x)
    }

    fn soft_cap(&mut self, x: Buf, _: f32) -> Result {
        refuse_frozen("soft_cap", &[x])?;
        self.count_elementwise(x)
    }

    fn gather(&mut self, out: Buf, _: Buf, _: Buf) -> Result {
        refuse_frozen("gather", &[out])?;
        self.count_elementwise(out)
    }

    fn scatter(&mut self, out: Buf, rows: Buf, _: Buf) -> Result {
        refuse_frozen("scatter", &[out])?;
        self.count_elementwise(rows)
    }

    fn matmul(&mut self, out: Buf, _: f32, terms: &[(Operand, Operand)], _: &[Buf]) -> Result {
        refuse_frozen("matmul", &[out])?;
        let weights: f64 = terms.iter().map(|(_, b)| b.buf.elements() as f64).sum();
        self.work += weights * (out.rows as f64 + self.costs.weight);
        self.count_elementwise(out)
    }

    fn rms_norm(&mut self, out: Buf, _: Buf, _: Buf, _: f32) -> Result {
        refuse_frozen("rms_norm", &[out])?;
        self.count_elementwise(out)
    }

    fn add_rms_norm(&mut self, out: Buf, sum: Buf, _: Buf, _: Buf, _: f32) -> Result {
        refuse_frozen("add_rms_norm", &[out, sum])?;
        self.count_elementwise(out)
    }

    fn rms_norm_backward(&mut self, dx: Buf, _: Buf, _: Buf, _: Buf, _: f32, _: bool) -> Result {
        refuse_frozen("rms_norm_backward", &[dx])?;
        self.count_elementwise(dx)
    }

    fn rope_angles(&mut self, _: &RopeAngles, out: Buf) -> Result {
        refuse_frozen("rope_angles", &[out])?;
        self.count_elementwise(out)
    }

    fn qk_norm_rope(&mut self, _: &QkNormRope, out: Buf) -> Result {
        refuse_frozen("qk_norm_rope", &[out])?;
        self.count_elementwise(out)
    }

    fn qk_norm_rope_backward(&mut self, _: &QkNormRope, grad: Buf) -> Result {
        refuse_frozen("qk_norm_rope_backward", &[grad])?;
        self.count_elementwise(grad)
    }

    fn attention(&mut self, op: &Attention) -> Result {
        refuse_frozen("attention", &[op.out, op.lse])?;
        self.count_attention(op, 2.0)
    }

    fn attention_backward(&mut self, op: &Attention, _: Buf, grads: Qkv, scratch: Buf) -> Result {
        refuse_frozen("attention_backward", &[grads.q, grads.k, grads.v, scratch])?;
        self.count_attention(op, 7.0)
    }

    fn conv(&mut self, _: &Conv, out: Buf) -> Result {
        refuse_frozen("conv", &[out])?;
        self.count_elementwise(out)
    }

    fn conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result {
        refuse_frozen("conv_backward", &[d_out, dx])?;
        if op.silu {
            self.count_elementwise(d_out)?;
        }
        self.count_elementwise(dx)
    }

    fn scan(&mut self, op: &Scan, out: Buf) -> Result {
        refuse_frozen("scan", &[out, op.scratch])?;
        self.count_scan(op, 2.0)
    }

    fn scan_backward(&mut self, op: &Scan, _: Buf, d_xbc: Buf, d_dt: Buf) -> Result {
        refuse_frozen("scan_backward", &[d_xbc, d_dt, op.scratch])?;
        self.count_scan(op, 5.0)
    }

    fn scan_cached(&mut self, op: &Scan, _: Buf, states: Buf, out: Buf) -> Result {
        refuse_frozen("scan_cached", &[states, out])?;
        self.count_scan(op, 2.0)
    }

    fn attend_cached(&mut self, op: &CachedAttention, out: Buf) -> Result {
        refuse_frozen("attend_cached", &[out, op.keys, op.values])?;
        self.count_elementwise(out)
    }

    fn sample_tokens(&mut self, op: &SampleTokens, out: Buf) -> Result {
        refuse_frozen("sample_tokens", &[out])?;
        self.count_elementwise(op.logits)
    }

    fn glu(&mut self, out: Buf, _: Buf, _: Buf, _: Activation) -> Result {
        refuse_frozen("glu", &[out])?;
        self.count_elementwise(out)
    }

    fn glu_backward(&mut self, gate: Buf, up: Buf, d_out: Buf, _: Activation) -> Result {
        refuse_frozen("glu_backward", &[gate, up, d_out])?;
        self.count_elementwise(gate)
    }

    fn add_noise(&mut self, x: Buf, _: UniformNoise) -> Result {
        refuse_frozen("add_noise", &[x])?;
        self.count_elementwise(x)
    }

    fn dropout(&mut self, out: Buf, _: Buf, _: Dropout, _: bool) -> Result {
        refuse_frozen("dropout", &[out])?;
        self.count_elementwise(out)
    }

    fn cross_entropy(&mut self, op: &CrossEntropy) -> Result {
        refuse_frozen("cross_entropy", &[op.logits, op.log_probs])?;
        self.count_elementwise(op.logits)
    }

    fn soft_cross_entropy(&mut self, op: &SoftCrossEntropy) -> Result {
        refuse_frozen("soft_cross_entropy", &[op.logits, op.log_probs])?;
        self.count_elementwise(op.logits)
    }

    fn top_log_probs(&mut self, op: &TopLogProbs) -> Result {
        refuse_frozen("top_log_probs", &[op.ids, op.log_probs])?;
        self.count_elementwise(op.logits)
    }

    fn add_dot(&mut self, total: Buf, a: Buf, _: Buf) -> Result {
        refuse_frozen("add_dot", &[total])?;
        self.count_elementwise(a)
    }

    fn adamw(&mut self, op: &AdamW) -> Result {
        refuse_frozen("adamw", &[op.values, op.first_moments, op.second_moments])?;
        self.count_elementwise(op.values)
    }
}
