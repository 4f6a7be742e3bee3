//! The trained tensors that a pass applies on top of a model's frozen weights.

use std::ops::Range;

use fthost_backend::{Buf, DType, Device, Operand, Result};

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
}

/// Computes `grad += a·b`, if there is a gradient.
pub(crate) fn add_grad(device: &mut Device, grad: Option<Buf>, a: Operand, b: Operand) -> Result {
    match grad {
        Some(grad) => device.matmul(grad, 1.0, &[(a, b)], &[grad]),
        None => Ok(()),
    }
}

/// Names a module that may take LoRA, such as one layer's `k_proj`, by its place in the `Linear` that computes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearId {
    /// The index of the `Linear`, which modules with the same input share.
    pub(crate) linear: usize,
    /// The number of columns in that `Linear`'s output.
    pub(crate) linear_outputs: usize,
    /// The first of those columns that belongs to this module.
    pub(crate) first_output: usize,
}

impl LinearId {
    pub(crate) fn new(linear: usize, linear_outputs: usize, first_output: usize) -> Self {
        Self { linear, linear_outputs, first_output }
    }
}

/// The LoRA matrices of one module, which add scale · (dropout(x)·Aᵀ)·Bᵀ to its output.
#[derive(Clone, Copy)]
pub struct LoraWeights {
    pub a: Weight, // [rank, in]
    pub b: Weight, // [out, rank]
    pub scale: f32,
    /// The probability that dropout zeroes a value of x.
    pub dropout: f32,
    /// The salt gives this module a dropout mask of its own.
    pub salt: u32,
}

/// The LoRA of all the modules of one `Linear`, copied into two matrices in the activations' type. For q, k and v:
///
/// ```text
///     ⎡Aq⎤       ⎡Bq  0   0 ⎤
/// a = ⎢Ak⎥   b = ⎢0   Bk  0 ⎥
///     ⎣Av⎦       ⎣0   0   Bv⎦
/// ```
#[derive(Clone)]
pub(crate) struct FusedLora {
    pub a: Buf, // [sum of the ranks, in]
    pub b: Buf, // [sum of the outputs, sum of the ranks]
    pub modules: Vec<FusedModule>,
}

/// One module's part of a [`FusedLora`].
#[derive(Clone)]
pub(crate) struct FusedModule {
    /// The module's rows of `a`, which are also its columns of `b`.
    pub ranks: Range<usize>,
    /// The module's rows of `b`.
    pub outputs: Range<usize>,
    /// The trained matrices themselves, with their gradients.
    pub weights: LoraWeights,
}

impl FusedLora {
    /// Pushes the two matrices for modules of one `Linear`. They are not filled yet.
    fn push(device: &mut Device, loras: &[(LinearId, LoraWeights)], dtype: DType) -> Result<Self> {
        let mut modules = Vec::new();
        let mut total_rank = 0;
        for &(id, weights) in loras {
            let [outputs, rank] = weights.b.value.shape();
            let outputs = id.first_output..id.first_output + outputs;
            modules.push(FusedModule { ranks: total_rank..total_rank + rank, outputs, weights });
            total_rank += rank;
        }
        let (id, first) = loras[0];
        let a = device.push([total_rank, first.a.value.cols()], dtype)?;
        let b = device.push([id.linear_outputs, total_rank], dtype)?;
        Ok(Self { a, b, modules })
    }

    /// Returns the block of `b` that holds the B of `module`.
    fn b_of(&self, module: &FusedModule) -> Buf {
        self.b.slice(module.outputs.clone()).columns(module.ranks.clone())
    }
}

/// The trained tensors that one pass applies on top of the frozen weights. The default is the base model alone.
#[derive(Clone, Default)]
pub struct ParamBindings {
    /// The list is indexed by [`LinearId::linear`]. The layers past the end have no LoRA.
    lora: Vec<Option<FusedLora>>,
}

impl ParamBindings {
    /// Pushes a copy of the LoRA matrices, in `dtype` and in the layout that the blocks compute with. The copy does not
    /// follow later changes of the values. `loras` must be in the order of the model's modules.
    pub fn push_lora(device: &mut Device, loras: &[(LinearId, LoraWeights)], dtype: DType) -> Result<Self> {
        let mut bindings = Self::default();
        let mut copies = Vec::new();
        device.zero_pushed(|device| {
            for of_linear in loras.chunk_by(|(one, _), (next, _)| one.linear == next.linear) {
                let fused = FusedLora::push(device, of_linear, dtype)?;
                for module in &fused.modules {
                    copies.push((fused.a.slice(module.ranks.clone()), module.weights.a.value));
                    copies.push((fused.b_of(module), module.weights.b.value));
                }
                let (id, _) = of_linear[0];
                assert!(id.linear >= bindings.lora.len(), "the modules are out of order");
                bindings.lora.resize(id.linear, None);
                bindings.lora.push(Some(fused));
            }
            Ok(())
        })?;
        device.copy_many(&copies)?;
        Ok(bindings)
    }

    pub(crate) fn lora(&self, linear: usize) -> Option<&FusedLora> {
        self.lora.get(linear)?.as_ref()
    }
}
