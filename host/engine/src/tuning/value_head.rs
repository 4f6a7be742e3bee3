//! The value head of a reward model. It is trained beside the adapter, and saved in a file of its own.

use std::rc::Rc;

use fthost_backend::{Buf, Device};
use fthost_model::{HeadOutput, LoraLayout, NamedBuf, TensorFiles, ValueHead, device_error};
use fthost_types::Result;

use super::linear_init::LinearInit;
use crate::params::{ParamHyperparameters, ParamSpec, Params};

/// These are the names in TRL's `AutoModelForCausalLMWithValueHead`.
const WEIGHT_NAME: &str = "v_head.summary.weight";
const BIAS_NAME: &str = "v_head.summary.bias";

/// Where a value head's first values come from.
pub enum ValueHeadInit {
    /// The weight and the bias are uniform within ±1/√hidden. They take the random numbers that come after the first
    /// `skipped`.
    Seed {
        seed: u64,
        skipped: usize,
    },
    Saved(Rc<TensorFiles>),
}

impl ValueHeadInit {
    /// Gives the values that PyTorch draws after `set_seed`, once PEFT has drawn those of an adapter with this layout.
    pub fn after_adapter(seed: u64, layout: &LoraLayout) -> Self {
        let elements = |shape: &[usize]| shape.iter().product::<usize>();
        // PEFT fills each A twice, and each B once.
        let drawn = layout.modules.iter().map(|module| 2 * elements(&module.a.shape) + elements(&module.b.shape));
        Self::Seed { seed, skipped: drawn.sum() }
    }
}

/// A value head's weight and bias are the last two tensors of [`Params`].
pub struct ValueHeadSpec {
    pub hidden_size: usize,
    pub dropout: f32,
    pub init: ValueHeadInit,
}

impl ValueHeadSpec {
    pub(crate) const TENSORS: usize = 2;

    pub(crate) fn param_specs(&self) -> [ParamSpec; Self::TENSORS] {
        let declare = |name: &str, shape, has_weight_decay| ParamSpec {
            name: name.to_owned(),
            shape,
            section: u32::MAX,
            hyperparameters: ParamHyperparameters { lr_ratio: 1.0, has_weight_decay, head: Some(HeadOutput::Rewards) },
        };
        [declare(WEIGHT_NAME, vec![1, self.hidden_size], true), declare(BIAS_NAME, vec![1], false)]
    }

    /// Writes the first values of the weight and the bias, which are `tensors`.
    pub(crate) fn initialize(&self, device: &mut Device, tensors: &[NamedBuf]) -> Result<()> {
        let (seed, skipped) = match &self.init {
            ValueHeadInit::Saved(saved) => return saved.upload(device, tensors),
            ValueHeadInit::Seed { seed, skipped } => (*seed, *skipped),
        };
        let mut init = LinearInit::new(seed);
        init.skip(skipped);
        for tensor in tensors {
            init.fill(device, tensor.buf, self.hidden_size).map_err(device_error)?;
        }
        Ok(())
    }

    /// Returns the head for a model to compute with. Its weight is the tensor `first` of the flat buffer `values`.
    pub(crate) fn bind(&self, params: &Params, first: usize, values: Buf) -> ValueHead {
        ValueHead {
            weight: params.weight(first, values),
            bias: params.tensor(first + 1, values),
            dropout: self.dropout,
        }
    }
}
