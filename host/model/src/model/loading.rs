//! Loads a model's frozen weights onto a device.

use std::hash::Hasher;

use fthost_backend::{Costs, DType, Device, DryRun};
use fthost_types::{Offload, Result};

use super::Model;
use crate::base::BaseModel;
use crate::blocks::{Embedding, Head, LmHead, PerLayerEmbedding, Rope, RopeTables};
use crate::double_buffer::DoubleBuffer;
use crate::error::device_error;
use crate::layer::Layer;
use crate::loader::{Loader, Storage};
use crate::spec::ModelSpec;

fn load_layer(loader: &mut Loader, spec: &ModelSpec, index: usize, rope: Option<Rope>) -> Result<Layer> {
    let name = format!("{}.{index}", spec.layers_name);
    Layer::load(loader, &spec.layers[index], &name, spec.embedding.hidden_size, rope, spec.layer_scalar_name)
}

/// Allocates the two buffers that offloaded layers stream through. A dry run sizes them for the largest layer.
fn allocate_weight_buffers(loader: &mut Loader, base: &BaseModel) -> Result<DoubleBuffer> {
    let mut dry_device = DryRun::device(Costs::CPU);
    let dry_loader = &mut Loader::new(&mut dry_device, base, loader.storage);
    let mut largest_bytes = 0;
    for index in 0..base.spec.layers() {
        let before = dry_loader.device.used().frozen;
        // A RoPE table is no part of its layers' weights.
        load_layer(dry_loader, &base.spec, index, None)?;
        largest_bytes = largest_bytes.max(dry_loader.device.used().frozen - before);
    }
    let shape = [largest_bytes / size_of::<u32>(), 1];
    let even = loader.device.frozen(shape, DType::U32).map_err(device_error)?;
    let odd = loader.device.frozen(shape, DType::U32).map_err(device_error)?;
    DoubleBuffer::new(loader.device, [even, odd], base.spec.layers()).map_err(device_error)
}

impl Model {
    /// Loads the weights into the frozen region of the device's arena.
    /// Checkpoints record `weights_hash`, so the order in which tensors are loaded must not change.
    pub fn load(device: &mut Device, base: &BaseModel, storage: Storage) -> Result<Self> {
        let spec = &base.spec;
        let mut loader = Loader::new(device, base, storage);

        let mut rope_tables = RopeTables::default();
        let mut layer_ropes = Vec::new();
        for layer in &spec.layers {
            layer_ropes.push(match &layer.rope {
                Some(rope) => Some(rope_tables.load(&mut loader, rope)?),
                None => None,
            });
        }
        let embed_tokens = Embedding::load(
            &mut loader,
            spec.embedding.name,
            spec.embedding.shape(),
            spec.embedding_scale,
            spec.padding_id,
        )?;

        let weight_buffers =
            if storage.offload == Offload::All { Some(allocate_weight_buffers(&mut loader, base)?) } else { None };
        let mut layers = Vec::new();
        let mut linears_through_layer = Vec::new();
        for (index, rope) in layer_ropes.into_iter().enumerate() {
            if let Some(buffers) = &weight_buffers {
                loader.device.place_frozen(Some(buffers.claim(index)));
            }
            layers.push(load_layer(&mut loader, spec, index, rope)?);
            linears_through_layer.push(loader.linears.len());
            if let Some(buffers) = &weight_buffers {
                loader.device.wait_transfers().map_err(device_error)?;
                buffers.offload(loader.device, index).map_err(device_error)?;
            }
        }
        loader.device.place_frozen(None);
        loader.device.wait_transfers().map_err(device_error)?;

        let norm = spec.head.norm.load(&mut loader, spec.embedding.hidden_size)?;
        let mut per_layer_embedding = None;
        if let Some(inputs) = spec.per_layer_inputs {
            let model = spec.text_model_name();
            per_layer_embedding =
                Some(PerLayerEmbedding::load(&mut loader, inputs, model, spec.layers(), embed_tokens)?);
        }
        let head_weight = if spec.head.is_tied && !base.is_untied() {
            embed_tokens.table
        } else {
            loader.unquantized_matrix(&spec.head.weight_name(), spec.embedding.shape())?
        };
        let lm_head = LmHead::new(&mut loader, spec.head.name, head_weight);

        Ok(Self {
            embed_tokens,
            per_layer_embedding,
            rope_tables,
            layers,
            shared_kv_widths: spec.shared_kv_widths(),
            head: Head { norm, name: spec.head.name, lm_head, soft_cap: spec.logit_soft_cap },
            activations: storage.activations,
            residual_dtype: if spec.residual_in_fp32 { DType::F32 } else { storage.activations },
            offload: storage.offload,
            weight_buffers,
            parameters: loader.parameters,
            weights_hash: loader.hash.finish(),
            unused_tensors: base.unused_tensors(&loader.loaded),
            linears: loader.linears,
            linears_through_layer,
            replaceable: loader.replaceable,
            loaded_tensors: loader.loaded,
            dequantized_tensors: loader.dequantized,
            has_unquantized_experts: loader.has_unquantized_experts,
        })
    }

    /// Loads the model in a dry run, which checks the names and shapes of its tensors and reads no values.
    pub(crate) fn load_dry(base: &BaseModel) -> Result<Self> {
        let storage = Storage { activations: DType::F32, quantization: None, offload: Offload::None };
        Self::load(&mut DryRun::device(Costs::CPU), base, storage)
    }
}
