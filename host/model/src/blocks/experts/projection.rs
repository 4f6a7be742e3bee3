//! One projection of all of a layer's routed experts, with the LoRA that a pass binds to it.
//!
//! Its inputs and outputs are sorted rows: those of one expert lie together, and `offsets` says where.

use fthost_backend::{Buf, DType, Device, GroupedMatmul, GroupedWeightGrad, Operand, Result};

use crate::blocks::linear::LinearContext;
use crate::expert_weights::ExpertMatrices;
use crate::params::ExpertsLora;

/// For the rows of expert e, y = x·W\[e\]ᵀ + bias\[e\] + low·B\[e\]ᵀ, where low = scale · x·A\[e\]ᵀ.
#[derive(Clone, Copy)]
pub(super) struct Projection<'a> {
    matrices: ExpertMatrices,
    lora: Option<&'a ExpertsLora>,
    offsets: Buf, // [experts + 1, 1]
}

/// The second half of a backward, which needs x. Only a projection that has LoRA has one.
#[must_use]
pub(super) struct LoraGrads<'a> {
    projection: Projection<'a>,
    lora: &'a ExpertsLora,
    dy: Buf,
    /// scale · dy·B
    d_low: Buf,
}

impl<'a> Projection<'a> {
    pub fn new(matrices: ExpertMatrices, context: LinearContext<'a>, offsets: Buf) -> Self {
        Self { matrices, lora: context.params.experts_lora(matrices.index), offsets }
    }

    /// Describes the plain product of each expert's rows with its matrix in `weights`.
    fn product(self, x: Buf, weights: Operand) -> GroupedMatmul {
        GroupedMatmul { offsets: self.offsets, x, weights, scale: 1.0, bias: None, accumulate: false }
    }

    /// Pushes LoRA's scale times the product of `x` with A or B, which is as wide as the rank.
    fn push_low_rank(self, device: &mut Device, lora: &ExpertsLora, x: Buf, factor: Operand) -> Result<Buf> {
        let low = device.push([x.rows(), lora.rank()], x.dtype())?;
        device.grouped_matmul(&GroupedMatmul { scale: lora.weights.scale, ..self.product(x, factor) }, low)?;
        Ok(low)
    }

    pub fn forward(self, device: &mut Device, x: Buf, y: Buf) -> Result {
        let ExpertMatrices { weights, biases, .. } = self.matrices;
        device.grouped_matmul(&GroupedMatmul { bias: biases, ..self.product(x, weights.t()) }, y)?;
        let Some(lora) = self.lora else { return Ok(()) };
        device.scope(|device| {
            let low = self.push_low_rank(device, lora, x, lora.a.t())?;
            device.grouped_matmul(&GroupedMatmul { accumulate: true, ..self.product(low, lora.b.t()) }, y)
        })
    }

    /// Runs the first half of a backward: dx = dy·W + d_low·A. The caller frees what it pushes.
    pub fn input_grad(self, device: &mut Device, dy: Buf, dx: Buf) -> Result<Option<LoraGrads<'a>>> {
        device.grouped_matmul(&self.product(dy, self.matrices.weights.n()), dx)?;
        let Some(lora) = self.lora else { return Ok(None) };
        let d_low = self.push_low_rank(device, lora, dy, lora.b.n())?;
        device.grouped_matmul(&GroupedMatmul { accumulate: true, ..self.product(d_low, lora.a.n()) }, dx)?;
        Ok(Some(LoraGrads { projection: self, lora, dy, d_low }))
    }

    /// Pushes the dot product of each row of `dy` with its expert's bias, if there are biases.
    pub fn push_bias_dots(self, device: &mut Device, dy: Buf) -> Result<Option<Buf>> {
        let Some(biases) = self.matrices.biases else { return Ok(None) };
        let dots = device.push([dy.rows(), 1], DType::F32)?;
        device.grouped_matmul(&self.product(dy, biases.t()), dots)?;
        Ok(Some(dots))
    }
}

impl LoraGrads<'_> {
    /// Adds to the gradients of the matrices that are trained: dA = d_lowᵀ·x and dB = dyᵀ·low.
    pub fn accumulate(self, device: &mut Device, x: Buf) -> Result {
        let Self { projection, lora, dy, d_low } = self;
        let offsets = projection.offsets;
        if let Some(a_grad) = lora.weights.a.grad {
            let op = GroupedWeightGrad { offsets, dy: d_low, x, scale: 1.0, accumulate: true };
            device.grouped_weight_grad(&op, a_grad)?;
        }
        device.scope(|device| {
            let low = projection.push_low_rank(device, lora, x, lora.a.t())?;
            let stacked_grad = device.push(lora.b.shape(), DType::F32)?;
            let op = GroupedWeightGrad { offsets, dy, x: low, scale: 1.0, accumulate: false };
            device.grouped_weight_grad(&op, stacked_grad)?;
            lora.add_b_grad(device, stacked_grad)
        })
    }
}
