//! LoRA: each targeted linear layer gains `scale · B·A`, and only A and B are trained. DoRA also trains the
//! magnitude of each of those layers' outputs.

use std::rc::Rc;

use fthost_backend::{Buf, Device};
use fthost_model::{
    BaseModel, HeadOutput, LoraLayout, LoraModule, LoraWeights, Model, ParamBindings, SavedAdapter, TensorFiles,
    TensorSpec,
};

use super::linear_init::LinearInit;
use super::{TuningMethod, ValueHeadSpec, trained_modules};
use crate::params::{ParamHyperparameters, ParamSpec, Params};

/// Where an adapter's first values come from.
pub enum LoraInit {
    /// A is uniform within ±1/√in_features and B is zero, with the numbers that PEFT draws after `set_seed`.
    /// DoRA's magnitudes are the norms of the frozen weights' rows.
    Seed(u64),
    Saved(Rc<SavedAdapter>),
}

/// The tensors `2i` and `2i + 1` of [`Params`] are the A and the B of the layout's module `i`. With DoRA, the
/// magnitudes follow the last B, in the order of the modules.
pub struct Lora {
    /// The model that `layout` is for. A new adapter's whole copies and token rows start from its weights.
    pub base: Rc<BaseModel>,
    pub layout: LoraLayout,
    pub init: LoraInit,
    /// LoRA+ multiplies the learning rate of the B matrices and of DoRA's magnitudes by this.
    pub loraplus_lr_ratio: Option<f64>,
    pub value_head: Option<ValueHeadSpec>,
}

impl Lora {
    /// The index in [`Params`] of the first tensor of the layout's `trained_modules`, which follow LoRA's own.
    fn first_trained_module(&self) -> usize {
        self.layout.tensors().count()
    }
}

impl TuningMethod for Lora {
    fn param_specs(&self) -> Vec<ParamSpec> {
        let head_of = |module: &str| self.layout.is_head(module).then_some(HeadOutput::LogProbs);
        let declare = |module: &LoraModule, tensor: &TensorSpec, section, lr_ratio| ParamSpec {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            section,
            hyperparameters: ParamHyperparameters { lr_ratio, has_weight_decay: true, head: head_of(&module.name) },
        };
        // The As lie together, so that one product gives the gradients of the As of q, k and v.
        let b_ratio = self.loraplus_lr_ratio.unwrap_or(1.0);
        let mut specs = Vec::new();
        for module in &self.layout.modules {
            specs.push(declare(module, &module.a, 0, 1.0));
            specs.push(declare(module, &module.b, 1, b_ratio));
        }
        for module in &self.layout.modules {
            if let Some(magnitude) = &module.magnitude {
                // In LLaMA-Factory, LoRA+ gives every vector the rate of B.
                specs.push(declare(module, magnitude, 1, b_ratio));
            }
        }
        for tensor in &self.layout.trained_modules.tensors {
            specs.push(trained_modules::declare(tensor, self.loraplus_lr_ratio, head_of(&tensor.module)));
        }
        specs
    }

    fn value_head(&self) -> Option<&ValueHeadSpec> {
        self.value_head.as_ref()
    }

    fn saved_values(&self) -> Option<&TensorFiles> {
        match &self.init {
            LoraInit::Seed(_) => None,
            LoraInit::Saved(adapter) => Some(&adapter.tensors),
        }
    }

    fn initialize(&self, device: &mut Device, model: &Model, params: &Params) -> fthost_backend::Result {
        let LoraInit::Seed(seed) = self.init else { return Ok(()) };
        let first = self.first_trained_module();
        let trained = &self.layout.trained_modules;
        trained.upload_first_values(device, &self.base, |index| params.tensor(first + index, params.values))?;
        let mut init = LinearInit::new(seed);
        for index in 0..self.layout.modules.len() {
            let a = params.tensor(2 * index, params.values);
            let b = params.tensor(2 * index + 1, params.values);
            // PyTorch first fills A and B as ordinary linear layers, which uses up one random number for each value.
            init.skip(a.elements() + b.elements());
            init.fill(device, a, a.cols())?;
        }
        if self.layout.spec.is_dora {
            device.scope(|device| {
                let bindings = self.bind(device, model, params, params.values)?;
                bindings.initialize_dora_magnitudes(device)
            })?;
        }
        Ok(())
    }

    fn bind(
        &self,
        device: &mut Device,
        model: &Model,
        params: &Params,
        values: Buf,
    ) -> fthost_backend::Result<ParamBindings> {
        let first_magnitude = 2 * self.layout.modules.len();
        let mut loras = Vec::new();
        for (index, module) in self.layout.modules.iter().enumerate() {
            let weights = LoraWeights {
                a: params.weight(2 * index, values),
                b: params.weight(2 * index + 1, values),
                magnitude: module.magnitude.is_some().then(|| params.weight(first_magnitude + index, values)),
                scale: module.scale,
                dropout: self.layout.spec.dropout as f32,
                // A resumed run repeats its dropout masks only if each module keeps its salt from release to release.
                salt: index as u32,
            };
            loras.push((module.linear, weights));
        }
        let mut bindings = ParamBindings::push_lora(device, &loras, model.activations)?;
        bindings.compute_dora_norms(device, model)?;
        let first = self.first_trained_module();
        bindings.replacements =
            self.layout.trained_modules.bind(device, |index| params.weight(first + index, values))?;
        Ok(bindings)
    }
}
