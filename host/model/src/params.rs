//! The trained tensors that a pass applies on top of a model's frozen weights.

use std::ops::Range;

use fthost_backend::{Buf, Device, Operand, Result};

/// A matrix, with its gradient if it is trained.
#[derive(Clone, Copy)]
pub struct Weight {
    pub value: Buf,
    pub grad: Option<Buf>,
}

impl Weight {
    pub(crate) fn slice(self, rows: Range<usize>) -> Self {
        Self { value: self.value.slice(rows.clone()), grad: self.grad.map(|grad| grad.slice(rows)) }
    }

    /// Computes `grad += a·b`, if the matrix is trained.
    pub(crate) fn add_grad(&self, device: &mut Device, a: Operand, b: Operand) -> Result {
        if let Some(grad) = self.grad {
            device.matmul(grad, 1.0, &[(a, b)], &[grad])?;
        }
        Ok(())
    }
}

/// The index of a linear layer among those that may take LoRA, in the order of transformers' modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearId(pub(crate) usize);

/// The LoRA matrices of one linear layer, which add scale · (dropout(x)·Aᵀ)·Bᵀ to its output.
#[derive(Clone, Copy)]
pub struct LoraWeights {
    pub a: Weight, // [rank, in]
    pub b: Weight, // [out, rank]
    pub scale: f32,
    /// The probability that dropout zeroes a value of x.
    pub dropout: f32,
    /// The salt gives this layer a dropout mask of its own.
    pub salt: u32,
}

/// The trained tensors that one pass applies on top of the frozen weights. The default is the base model alone.
#[derive(Clone, Default)]
pub struct ParamBindings {
    /// The list is indexed by [`LinearId`]. The layers past the end have no LoRA.
    lora: Vec<Option<LoraWeights>>,
}

impl ParamBindings {
    pub fn set_lora(&mut self, linear: LinearId, weights: LoraWeights) {
        if self.lora.len() <= linear.0 {
            self.lora.resize(linear.0 + 1, None);
        }
        self.lora[linear.0] = Some(weights);
    }

    pub(crate) fn lora(&self, linear: LinearId) -> Option<&LoraWeights> {
        self.lora.get(linear.0)?.as_ref()
    }
}
