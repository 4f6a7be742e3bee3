//! Lets the grouped products use the tensor cores only on a GPU where those kernels have agreed with the plain ones.

use super::products::{DEEP_TILES, LARGE_TILES, PLAIN, PLAIN_GRADIENT, TENSOR_CORE_GRADIENT};
use crate::arena::Arena;
use crate::conformance::{encoded, first_difference};
use crate::cuda::Cuda;
use crate::cuda::gpu::SelfTest;
use crate::{Backend, Buf, DType, Dropout, GroupedMatmul, GroupedWeightGrad, Result};

/// The first expert has no rows, and the last has more than the largest tile.
const OFFSETS: [u32; 4] = [0, 0, 3, 134];
const EXPERTS: usize = OFFSETS.len() - 1;
const ROWS: usize = OFFSETS[EXPERTS] as usize;
/// The inner size takes more than one step in every kernel.
const INNER: usize = 288;
const COLS: usize = 96;
/// The plain kernels do not round the weights to bf16.
const TOLERANCE: f32 = 1e-2;

impl Cuda {
    /// Tells whether the tensor cores may compute `op`. The first call for a type of weights runs a self-test, and so
    /// waits for the device.
    pub(super) fn may_use_tensor_cores(&mut self, op: &GroupedMatmul) -> Result<bool> {
        let stored = op.weights.buf.dtype;
        Ok(op.x.dtype == DType::Bf16 && self.passes(SelfTest::GroupedMatmul(stored))?)
    }

    /// Works like [`Self::may_use_tensor_cores`], for a weight gradient.
    pub(super) fn gradient_may_use_tensor_cores(&mut self, op: &GroupedWeightGrad) -> Result<bool> {
        Ok(op.x.dtype == DType::Bf16 && self.passes(SelfTest::GroupedWeightGrad)?)
    }

    fn passes(&mut self, test: SelfTest) -> Result<bool> {
        if let Some((_, passed)) = self.gpu.self_tests.iter().find(|(earlier, _)| *earlier == test) {
            return Ok(*passed);
        }
        let mut arena = self.scratch();
        let offsets = arena.push([OFFSETS.len(), 1], DType::U32)?;
        self.write(offsets, bytemuck::cast_slice(&OFFSETS))?;
        let (name, passed) = match test {
            SelfTest::GroupedMatmul(stored) => ("product", self.matmuls_agree(&mut arena, offsets, stored)?),
            SelfTest::GroupedWeightGrad => ("weight gradient", self.gradients_agree(&mut arena, offsets)?),
        };
        if !passed {
            self.notices.push(format!(
                "the experts' {name} on the tensor cores failed its check on this GPU; the slower plain one ran"
            ));
        }
        self.gpu.self_tests.push((test, passed));
        Ok(passed)
    }

    /// Pushes values between -1 and 1, which differ from buffer to buffer.
    fn push_noise(&mut self, arena: &mut Arena, shape: [usize; 2], dtype: DType) -> Result<Buf> {
        let buf = arena.push(shape, dtype)?;
        let random = |at| Dropout::seed(&[buf.offset as u64, at]) as f32 / 2_147_483_648.0 - 1.0;
        let values: Vec<_> = (0..buf.elements() as u64).map(random).collect();
        self.write(buf, &encoded(&values, buf.cols, dtype))?;
        Ok(buf)
    }

    fn agree(&mut self, found: Buf, expected: Buf) -> Result<bool> {
        Ok(first_difference(&self.read(found)?, &self.read(expected)?, TOLERANCE).is_none())
    }

    /// Compares each kernel on the tensor cores with the plain one, in both directions.
    fn matmuls_agree(&mut self, arena: &mut Arena, offsets: Buf, stored: DType) -> Result<bool> {
        let x = self.push_noise(arena, [ROWS, INNER], DType::Bf16)?;
        let bias = Some(self.push_noise(arena, [EXPERTS, COLS], DType::Bf16)?);
        let forward = self.push_noise(arena, [EXPERTS * COLS, INNER], stored)?.t();
        let backward = self.push_noise(arena, [EXPERTS * INNER, COLS], stored)?.n();
        for weights in [forward, backward] {
            let op = GroupedMatmul { offsets, x, weights, scale: 0.5, bias, accumulate: false };
            let expected = self.push_noise(arena, [ROWS, COLS], DType::F32)?;
            self.launch_grouped_matmul(PLAIN, &op, expected)?;
            for kernels in [LARGE_TILES, DEEP_TILES] {
                let found = self.push_noise(arena, [ROWS, COLS], DType::F32)?;
                self.launch_grouped_matmul(kernels, &op, found)?;
                if !self.agree(found, expected)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn gradients_agree(&mut self, arena: &mut Arena, offsets: Buf) -> Result<bool> {
        let dy = self.push_noise(arena, [ROWS, COLS], DType::Bf16)?;
        let x = self.push_noise(arena, [ROWS, COLS], DType::Bf16)?;
        let op = GroupedWeightGrad { offsets, dy, x, scale: 0.5, accumulate: false };
        let expected = self.push_noise(arena, [EXPERTS * COLS, COLS], DType::F32)?;
        let found = self.push_noise(arena, [EXPERTS * COLS, COLS], DType::F32)?;
        self.launch_grouped_weight_grad(PLAIN_GRADIENT, &op, expected)?;
        self.launch_grouped_weight_grad(TENSOR_CORE_GRADIENT, &op, found)?;
        self.agree(found, expected)
    }
}
