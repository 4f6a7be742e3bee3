//! The self-tests that compare the grouped products on the tensor cores with the plain ones.

use super::products::{DEEP_TILES, LARGE_TILES, PLAIN, PLAIN_GRADIENT, TENSOR_CORE_GRADIENT};
use crate::conformance::first_difference;
use crate::cuda::Cuda;
use crate::{Backend, Buf, DType, GroupedMatmul, GroupedWeightGrad, Result};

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
    fn agree(&mut self, found: Buf, expected: Buf) -> Result<bool> {
        Ok(first_difference(&self.read(found)?, &self.read(expected)?, TOLERANCE).is_none())
    }

    /// Compares each kernel on the tensor cores with the plain one, in both directions.
    pub(in crate::cuda) fn grouped_matmuls_agree(&mut self, stored: DType) -> Result<bool> {
        let arena = &mut self.scratch();
        let offsets = self.push_column(arena, &OFFSETS)?;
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

    pub(in crate::cuda) fn grouped_weight_grads_agree(&mut self) -> Result<bool> {
        let arena = &mut self.scratch();
        let offsets = self.push_column(arena, &OFFSETS)?;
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
