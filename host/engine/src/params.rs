//! The table of trained tensors.

use std::ops::Range;

use fthost_backend::{Buf, DType, Device, Result};
use fthost_model::{HeadOutput, NamedBuf, Weight};

/// Each tensor starts at a multiple of this many values.
const ALIGNMENT: usize = 64;

/// One trained tensor, as a tuning method declares it.
#[derive(Clone, Debug)]
pub struct ParamSpec {
    /// The name under which the tensor is saved.
    pub name: String,
    /// The shape in which the tensor is saved. On a device, a vector `[len]` is the one row `[1, len]`.
    pub shape: Vec<usize>,
    /// In a flat buffer, the tensors lie in the order of their sections, and within a section in that of declaration.
    pub section: u32,
    pub hyperparameters: ParamHyperparameters,
}

/// How the optimizer treats one tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParamHyperparameters {
    /// The tensor's learning rate is the step's learning rate times this.
    pub lr_ratio: f64,
    pub has_weight_decay: bool,
    /// The tensor belongs to the head that gives this output, if it belongs to one head alone. A step that trains the
    /// other head does not decay it, as PyTorch leaves a tensor without a gradient alone.
    pub head: Option<HeadOutput>,
}

impl ParamHyperparameters {
    /// Whether the tensor has weight decay in a step whose loss comes from `trained_head`.
    pub(crate) fn is_decayed(&self, trained_head: HeadOutput) -> bool {
        self.has_weight_decay && self.head.is_none_or(|head| head == trained_head)
    }
}

/// Neighbouring tensors that the optimizer treats alike, so that one operation updates them all.
pub(crate) struct ParamGroup {
    /// Where the tensors are in a flat buffer.
    pub range: Range<usize>,
    pub hyperparameters: ParamHyperparameters,
}

struct Param {
    spec: ParamSpec,
    /// Where the tensor is in a flat buffer.
    range: Range<usize>,
}

/// The trained tensors and their gradients, in f32.
///
/// All tensors lie in one *flat buffer* of shape `[len, 1]`, with zeros between them. The gradients and the optimizer's
/// moments are flat buffers with the same offsets. So one operation takes the gradient's norm, and one all-reduces it.
pub struct Params {
    pub values: Buf,
    /// This buffer is empty if the tensors are only evaluated.
    pub grads: Buf,
    entries: Vec<Param>,
}

impl Params {
    /// Pushes values of zero, and gradients of zero if the tensors are `trainable`.
    pub(crate) fn push(device: &mut Device, specs: Vec<ParamSpec>, trainable: bool) -> Result<Self> {
        let mut entries: Vec<_> = specs.into_iter().map(|spec| Param { spec, range: 0..0 }).collect();
        let mut by_section: Vec<_> = entries.iter_mut().collect();
        by_section.sort_by_key(|param| param.spec.section);
        let mut len = 0;
        for param in by_section {
            let elements: usize = param.spec.shape.iter().product();
            param.range = len..len + elements;
            len += elements.next_multiple_of(ALIGNMENT);
        }
        let values = device.push_zeroed([len, 1], DType::F32)?;
        let grads = device.push_zeroed([if trainable { len } else { 0 }, 1], DType::F32)?;
        Ok(Self { values, grads, entries })
    }

    /// The number of trained values, without the padding between tensors.
    pub fn count(&self) -> u64 {
        self.entries.iter().map(|param| param.range.len() as u64).sum()
    }

    /// Returns the part of the buffer `flat` that belongs to tensor `index`, in that tensor's shape.
    pub fn tensor(&self, index: usize, flat: Buf) -> Buf {
        let Param { spec, range } = &self.entries[index];
        flat.slice(range.clone()).with_cols(spec.shape.last().copied().unwrap_or(1))
    }

    /// Returns tensor `index` for a block to compute with: its part of `values`, and its gradient if it has one.
    pub fn weight(&self, index: usize, values: Buf) -> Weight {
        let has_grads = self.grads.rows() > 0;
        Weight { value: self.tensor(index, values), grad: has_grads.then(|| self.tensor(index, self.grads)) }
    }

    /// Returns the current value of each tensor, under the name that it is saved with.
    pub(crate) fn named_values(&self) -> Vec<NamedBuf> {
        self.named_tensors(self.values, "")
    }

    /// Splits the buffer `flat` into its tensors, each under its name followed by `suffix`.
    pub fn named_tensors(&self, flat: Buf, suffix: &str) -> Vec<NamedBuf> {
        let named = |(index, Param { spec, .. }): (usize, &Param)| NamedBuf {
            name: format!("{}{suffix}", spec.name),
            shape: spec.shape.clone(),
            buf: self.tensor(index, flat),
        };
        self.entries.iter().enumerate().map(named).collect()
    }

    /// A group includes the padding between its tensors. Padding has a gradient of zero, so it stays zero.
    pub(crate) fn groups(&self) -> Vec<ParamGroup> {
        let mut groups: Vec<ParamGroup> = Vec::new();
        let mut in_memory_order: Vec<_> = self.entries.iter().collect();
        in_memory_order.sort_by_key(|param| param.range.start);
        for Param { spec, range } in in_memory_order {
            match groups.last_mut() {
                Some(group) if group.hyperparameters == spec.hyperparameters => group.range.end = range.end,
                _ => groups.push(ParamGroup { range: range.clone(), hyperparameters: spec.hyperparameters }),
            }
        }
        groups
    }
}
