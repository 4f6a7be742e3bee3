//! LoRA: each targeted linear layer gains `scale · B·A`, and only A and B are trained.

use std::rc::Rc;

use fthost_backend::{Buf, Device};
use fthost_model::{LoraLayout, LoraWeights, Model, ParamBindings, SavedAdapter, TensorFiles, TensorSpec};
use rand_mt::Mt;

use super::{TuningMethod, ValueHeadSpec};
use crate::params::{ParamHyperparameters, ParamSpec, Params};

/// Where an adapter's first values come from.
pub enum LoraInit {
    /// A is uniform within ±1/√in_features and B is zero, with the numbers that PEFT draws after `set_seed`.
    Seed(u64),
    Saved(Rc<SavedAdapter>),
}

/// The tensors `2i` and `2i + 1` of [`Params`] are the A and the B of the layout's module `i`.
pub struct Lora {
    pub layout: LoraLayout,
    pub init: LoraInit,
    /// LoRA+ multiplies the learning rate of the B matrices by this. It is 1 for plain LoRA.
    pub loraplus_lr_ratio: f64,
    pub value_head: Option<ValueHeadSpec>,
}

impl TuningMethod for Lora {
    fn param_specs(&self) -> Vec<ParamSpec> {
        let declare = |tensor: &TensorSpec, section, lr_ratio| ParamSpec {
            name: tensor.name.clone(),
            shape: tensor.shape.to_vec(),
            section,
            hyperparameters: ParamHyperparameters { lr_ratio, has_weight_decay: true },
        };
        // The As lie together, so that one product gives the gradients of the As of q, k and v.
        let modules = self.layout.modules.iter();
        modules.flat_map(|module| [declare(&module.a, 0, 1.0), declare(&module.b, 1, self.loraplus_lr_ratio)]).collect()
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

    fn initialize(&self, device: &mut Device, _: &Model, params: &Params) -> fthost_backend::Result {
        let LoraInit::Seed(seed) = self.init else { return Ok(()) };
        let mut random = Mt::new(seed as u32);
        for index in 0..self.layout.modules.len() {
            let a = params.tensor(2 * index, params.values);
            let b = params.tensor(2 * index + 1, params.values);
            let bound = 1.0 / (a.cols() as f32).sqrt();
            // PyTorch first fills A and B as ordinary linear layers, which uses up one random number for each value.
            // They are skipped inside the upload, which a dry run never calls.
            let mut to_skip = a.elements() + b.elements();
            device.upload(a, &mut |chunk| {
                for _ in 0..std::mem::take(&mut to_skip) {
                    random.next_u32();
                }
                for bytes in chunk.as_chunks_mut().0 {
                    let uniform = (random.next_u32() & 0xff_ffff) as f32 / 16_777_216.0;
                    *bytes = (uniform * (2.0 * bound) - bound).to_le_bytes();
                }
                Ok(())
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
        let mut loras = Vec::new();
        for (index, module) in self.layout.modules.iter().enumerate() {
            let weights = LoraWeights {
                a: params.weight(2 * index, values),
                b: params.weight(2 * index + 1, values),
                scale: module.scale,
                dropout: self.layout.spec.dropout as f32,
                // A resumed run repeats its dropout masks only if each module keeps its salt from release to release.
                salt: index as u32,
            };
            loras.push((module.linear, weights));
        }
        ParamBindings::push_lora(device, &loras, model.activations)
    }
}
