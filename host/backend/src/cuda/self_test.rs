//! The self-tests. A kernel for the tensor cores runs only on a GPU where it has agreed with a slower, plainer one.

use super::Cuda;
use crate::arena::Arena;
use crate::conformance::encoded;
use crate::{Backend, Buf, DType, Dropout, Result};

/// The kernels that one self-test compares.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SelfTest {
    FusedAttention { head_dim: usize },
    GroupedMatmul { weights: DType },
    GroupedWeightGrad,
}

impl SelfTest {
    fn failure_notice(self) -> String {
        let (kernels, fallback) = match self {
            Self::FusedAttention { head_dim } => (format!("fused attention for heads of {head_dim}"), "tiled"),
            Self::GroupedMatmul { .. } => ("the experts' product on the tensor cores".to_owned(), "plain"),
            Self::GroupedWeightGrad => ("the experts' weight gradient on the tensor cores".to_owned(), "plain"),
        };
        format!("{kernels} failed its check on this GPU; the slower {fallback} one ran")
    }
}

impl Cuda {
    /// Tells whether `test` passes on this GPU. Only the first call for a test runs it. That call waits for the device,
    /// and overwrites the scratch.
    pub(super) fn passes(&mut self, test: SelfTest) -> Result<bool> {
        if let Some((_, passed)) = self.self_tests.iter().find(|(earlier, _)| *earlier == test) {
            return Ok(*passed);
        }
        let passed = match test {
            SelfTest::FusedAttention { head_dim } => self.fused_attention_agrees(head_dim)?,
            SelfTest::GroupedMatmul { weights } => self.grouped_matmuls_agree(weights)?,
            SelfTest::GroupedWeightGrad => self.grouped_weight_grads_agree()?,
        };
        if !passed {
            self.notices.push(test.failure_notice());
        }
        self.self_tests.push((test, passed));
        Ok(passed)
    }

    /// Pushes values between -2 and 2, which differ from buffer to buffer.
    pub(super) fn push_noise(&mut self, arena: &mut Arena, shape: [usize; 2], dtype: DType) -> Result<Buf> {
        let buf = arena.push(shape, dtype)?;
        let random = |at| Dropout::seed(&[buf.offset as u64, at]) as f32 / 1_073_741_824.0 - 2.0;
        let values: Vec<_> = (0..buf.elements() as u64).map(random).collect();
        self.write(buf, &encoded(&values, buf.cols, dtype))?;
        Ok(buf)
    }

    /// Pushes a column of u32.
    pub(super) fn push_column(&mut self, arena: &mut Arena, values: &[u32]) -> Result<Buf> {
        let buf = arena.push([values.len(), 1], DType::U32)?;
        self.write(buf, bytemuck::cast_slice(values))?;
        Ok(buf)
    }
}
