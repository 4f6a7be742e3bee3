//! The trained tensors that a pass applies on top of a model's frozen weights.

use std::collections::BTreeMap;
use std::ops::Range;

use fthost_backend::{Buf, DType, Device, Operand, Result};

use crate::blocks::ValueHead;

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
    /// A projection of routed experts has this, and its columns are then those of one expert.
    pub(crate) experts: Option<ExpertStack>,
}

/// Describes a parameter that holds one projection's matrix for each of a layer's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ExpertStack {
    pub count: usize,
    /// Whether transformers holds each expert's matrix as `[in, out]`.
    pub is_transposed: bool,
    /// Whether the outputs of the gate and of up take turns in transformers, and so in LoRA's B.
    pub is_interleaved: bool,
}

impl LinearId {
    pub(crate) fn new(linear: usize, linear_outputs: usize, first_output: usize) -> Self {
        Self { linear, linear_outputs, first_output, experts: None }
    }
}

/// The LoRA matrices of one module, which add scale · (dropout(x)·Aᵀ)·Bᵀ to its output.
///
/// For routed experts they have PEFT's layout. A is `[experts · rank, in]`, expert by expert. B is
/// `[out, rank · experts]`, with the expert varying fastest.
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

/// The LoRA of one projection of routed experts, copied into a stack of A and a stack of B in the activations' type.
#[derive(Clone)]
pub(crate) struct ExpertsLora {
    pub a: Buf, // [experts · rank, in]
    pub b: Buf, // [experts · out, rank]
    /// The trained matrices themselves, with their gradients.
    pub weights: LoraWeights,
    stack: ExpertStack,
}

impl ExpertsLora {
    /// Pushes and fills the two stacks.
    fn push(device: &mut Device, stack: ExpertStack, weights: LoraWeights, dtype: DType) -> Result<Self> {
        let trained_b = weights.b.value;
        let a = device.push(weights.a.value.shape(), dtype)?;
        let b = device.push([stack.count * trained_b.rows(), trained_b.cols() / stack.count], dtype)?;
        device.copy(a, weights.a.value)?;
        device.scope(|device| {
            let mut gate_first = trained_b;
            if stack.is_interleaved {
                gate_first = device.push_like(trained_b)?;
                device.copy_many(&gate_and_up_rows(gate_first, trained_b))?;
            }
            // Seen as `[out · rank, experts]`, PEFT's B has a column for each expert.
            device.transpose(b.with_cols(b.elements() / stack.count), gate_first.with_cols(stack.count), false)
        })?;
        Ok(Self { a, b, weights, stack })
    }

    pub fn rank(&self) -> usize {
        self.b.cols()
    }

    /// Adds `stacked`, which has the layout of [`Self::b`], to the gradient of the trained B.
    pub fn add_b_grad(&self, device: &mut Device, stacked: Buf) -> Result {
        let Some(grad) = self.weights.b.grad else { return Ok(()) };
        let experts = self.stack.count;
        let by_expert = stacked.with_cols(stacked.elements() / experts);
        if !self.stack.is_interleaved {
            return device.transpose(grad.with_cols(experts), by_expert, true);
        }
        device.scope(|device| {
            let gate_first = device.push_like(grad)?;
            device.transpose(gate_first.with_cols(experts), by_expert, false)?;
            let interleaved = device.push_like(grad)?;
            device.copy_many(&gate_and_up_rows(gate_first, interleaved).map(|(from, to)| (to, from)))?;
            device.add(grad, interleaved)
        })
    }
}

/// Pairs the first half of the rows of `gate_first` with the even rows of `interleaved`, and the second with the odd.
fn gate_and_up_rows(gate_first: Buf, interleaved: Buf) -> [(Buf, Buf); 2] {
    let [rows, cols] = gate_first.shape();
    let [even, odd] = interleaved.with_cols(2 * cols).split_columns([cols; 2]);
    [(gate_first.slice(0..rows / 2), even), (gate_first.slice(rows / 2..rows), odd)]
}

/// The trained tensors that one pass applies on top of the frozen weights. The default is the base model alone.
#[derive(Clone, Default)]
pub struct ParamBindings {
    /// The list is indexed by [`LinearId::linear`]. The layers past the end have no LoRA.
    lora: Vec<Option<FusedLora>>,
    /// The keys are [`LinearId::linear`] too.
    experts_lora: BTreeMap<usize, ExpertsLora>,
    /// Only a reward model has a value head.
    pub value_head: Option<ValueHead>,
}

impl ParamBindings {
    /// Pushes a copy of the LoRA matrices, in `dtype` and in the layout that the blocks compute with. The copy does not
    /// follow later changes of the values. The linear modules in `loras` must be in the model's order.
    pub fn push_lora(device: &mut Device, loras: &[(LinearId, LoraWeights)], dtype: DType) -> Result<Self> {
        let mut bindings = Self::default();
        let mut of_modules = Vec::new();
        for &(id, weights) in loras {
            if let Some(stack) = id.experts {
                bindings.experts_lora.insert(id.linear, ExpertsLora::push(device, stack, weights, dtype)?);
            } else {
                of_modules.push((id, weights));
            }
        }
        let mut copies = Vec::new();
        device.zero_pushed(|device| {
            for of_linear in of_modules.chunk_by(|(one, _), (next, _)| one.linear == next.linear) {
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

    pub(crate) fn experts_lora(&self, linear: usize) -> Option<&ExpertsLora> {
        self.experts_lora.get(&linear)
    }
}
