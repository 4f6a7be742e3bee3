//! Gemma 4's per-layer inputs: a short vector for each token and layer, which that layer mixes into the stream.
//!
//! [`PerLayerEmbedding`] computes all of them before the first layer, side by side in one buffer. Each layer's
//! [`PerLayerGate`] reads its own columns, and its backward replaces them with their gradient. After the first layer's
//! backward, the buffer therefore holds the gradient for all the inputs.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use fthost_backend::{Activation, Buf, Device, Result, chunk_ranges};

use super::embedding::{Embedding, TokenIds};
use super::linear::{KeptLow, Linear, LinearContext};
use super::norm::{NormSpec, RmsNorm};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct PerLayerInputsSpec {
    pub vocab_size: usize,
    /// The number of values in one layer's input.
    pub width: usize,
    pub eps: f32,
}

/// inputs = (table[id] · √width + norm(projection(embedding) / √hidden)) / √2, with a norm over each layer's part.
pub(crate) struct PerLayerEmbedding {
    embed_tokens: Embedding, // [vocab, hidden]
    pub table: Embedding,    // [vocab, layers · width]
    projection: Linear,      // [layers · width, hidden]
    norm: RmsNorm,
}

/// y = norm(projection(gelu(gate(x)) · input)), where x is the residual stream.
///
/// Its matrices are so narrow that the backward always recomputes it.
pub(super) struct PerLayerGate {
    /// The layer's columns of the per-layer inputs.
    columns: Range<usize>,
    gate: Linear,       // [width, hidden]
    projection: Linear, // [hidden, width]
    norm: RmsNorm,
}

/// What a [`PerLayerGate`] computes before its norm.
struct GateActivations {
    gate: Buf,      // [tokens, width]
    projected: Buf, // [tokens, hidden]
}

impl PerLayerEmbedding {
    /// The names of the table, the projection and the norm, relative to the text model.
    pub const MODULES: [&str; 3] =
        ["embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"];

    /// Loads the modules of the text model called `model`, which has `layers` layers.
    pub fn load(
        loader: &mut Loader,
        spec: PerLayerInputsSpec,
        model: &str,
        layers: usize,
        embed_tokens: Embedding,
    ) -> fthost_types::Result<Self> {
        let PerLayerInputsSpec { vocab_size, width, eps } = spec;
        let hidden_size = embed_tokens.width();
        let [table_module, projection_module, norm_module] = Self::MODULES;
        let table_name = format!("{model}.{table_module}");
        let table_shape = [vocab_size, layers * width];
        let table_scale = Some((width as f32).sqrt());
        let table = Embedding::load(loader, &table_name, table_shape, table_scale, embed_tokens.padding_id)?;
        let projection_name = format!("{model}.{projection_module}");
        let projection = Linear::load(loader, projection_name, [layers * width, hidden_size], false)?;
        // Dividing a norm's input by √hidden is the same as multiplying its epsilon by hidden.
        let norm_spec = NormSpec::new(norm_module, eps * hidden_size as f32);
        let norm = norm_spec.load_in(loader, model, width)?;
        Ok(Self { embed_tokens, table, projection, norm })
    }

    /// Pushes the embeddings of `ids`, and their projection.
    fn project(&self, device: &mut Device, context: LinearContext, ids: TokenIds, inputs: Buf) -> Result<(Buf, Buf)> {
        let embeddings = device.push([inputs.rows(), self.embed_tokens.width()], inputs.dtype())?;
        self.embed_tokens.forward(device, context.params, ids, embeddings)?;
        let projected = device.push_like(inputs)?;
        self.projection.forward(device, embeddings, context, &[projected], KeptLow::NONE)?;
        Ok((embeddings, projected))
    }

    /// Pushes the inputs of all layers, as `[tokens, layers · width]`.
    pub fn forward(
        &self,
        device: &mut Device,
        context: LinearContext,
        ids: TokenIds,
        chunk_tokens: usize,
    ) -> Result<Buf> {
        let all_inputs = self.projection.push_output(device, ids.buf.rows())?;
        for rows in chunk_ranges(0..all_inputs.rows(), chunk_tokens) {
            let ids = ids.slice(rows.clone());
            let inputs = all_inputs.slice(rows.clone());
            device.scope(|device| {
                let (_, projected) = self.project(device, context.slice(rows), ids, inputs)?;
                self.norm.bound(context.params).forward_into(device, projected, inputs)?;
                // The norm has read the projection, so its buffer is free.
                let from_table = projected;
                self.table.forward(device, context.params, ids, from_table)?;
                device.add(inputs, from_table)?;
                device.scale(inputs, FRAC_1_SQRT_2)
            })?;
        }
        Ok(all_inputs)
    }

    /// Adds to the gradients of the trained weights, those of the token embeddings among them. It overwrites `d_inputs`.
    pub fn backward(
        &self,
        device: &mut Device,
        context: LinearContext,
        ids: TokenIds,
        d_inputs: Buf,
        chunk_tokens: usize,
    ) -> Result {
        for rows in chunk_ranges(0..d_inputs.rows(), chunk_tokens) {
            let ids = ids.slice(rows.clone());
            let grad = d_inputs.slice(rows.clone());
            let context = context.slice(rows);
            device.scope(|device| {
                let (embeddings, projected) = self.project(device, context, ids, grad)?;
                device.scale(grad, FRAC_1_SQRT_2)?;
                self.table.backward(device, context.params, ids, grad)?;
                self.norm.bound(context.params).backward_in_place(device, projected, grad)?;
                if !self.embed_tokens.is_replaced(context.params) {
                    return self.projection.backward(device, embeddings, context, &[grad], KeptLow::NONE, None);
                }
                let d_embeddings = device.push_like(embeddings)?;
                self.projection.backward(device, embeddings, context, &[grad], KeptLow::NONE, Some(d_embeddings))?;
                self.embed_tokens.backward(device, context.params, ids, d_embeddings)
            })?;
        }
        Ok(())
    }
}

impl PerLayerGate {
    /// Loads the gate of the layer called `layer`, which has this `index`.
    pub fn load(
        loader: &mut Loader,
        spec: PerLayerInputsSpec,
        layer: &str,
        index: usize,
        hidden_size: usize,
    ) -> fthost_types::Result<Self> {
        let PerLayerInputsSpec { width, eps, .. } = spec;
        Ok(Self {
            columns: index * width..(index + 1) * width,
            gate: Linear::load(loader, format!("{layer}.per_layer_input_gate"), [width, hidden_size], false)?,
            projection: Linear::load(loader, format!("{layer}.per_layer_projection"), [hidden_size, width], false)?,
            norm: NormSpec::new("post_per_layer_input_norm", eps).load_in(loader, layer, hidden_size)?,
        })
    }

    fn project(&self, device: &mut Device, context: LinearContext, x: Buf, input: Buf) -> Result<GateActivations> {
        let gate = self.gate.push_output(device, x.rows())?;
        self.gate.forward(device, x, context, &[gate], KeptLow::NONE)?;
        let gated = device.push_like(gate)?;
        device.glu(gated, gate, input, Activation::GeluTanh)?;
        let projected = self.projection.push_output(device, x.rows())?;
        self.projection.forward(device, gated, context, &[projected], KeptLow::NONE)?;
        Ok(GateActivations { gate, projected })
    }

    /// Pushes y. `inputs` holds the inputs of all layers for the tokens of `x`. The caller frees what it pushes.
    pub fn forward(&self, device: &mut Device, context: LinearContext, x: Buf, inputs: Buf) -> Result<Buf> {
        let activations = self.project(device, context, x, inputs.columns(self.columns.clone()))?;
        self.norm.bound(context.params).forward(device, activations.projected)
    }

    /// Reads the gradient for y from `dx`, and adds the gate's share to it. It also replaces the layer's columns of
    /// `inputs` with their gradient. The caller frees what it pushes.
    pub fn backward(&self, device: &mut Device, context: LinearContext, x: Buf, inputs: Buf, dx: Buf) -> Result {
        let input = inputs.columns(self.columns.clone());
        let GateActivations { gate, projected } = self.project(device, context, x, input)?;
        let d_projected = self.norm.bound(context.params).backward(device, projected, dx)?;
        let d_gated = device.push_like(gate)?;
        let projection_grads = self.projection.input_grad(device, context, &[d_projected], Some(d_gated))?;
        // This replaces the gate and the input with their gradients, and d_gated with the input of the projection.
        device.glu_backward(gate, input, d_gated, Activation::GeluTanh)?;
        let gated = d_gated;
        projection_grads.accumulate(device, gated, KeptLow::NONE)?;

        let d_gate = gate;
        let share = device.push_like(projected)?;
        self.gate.backward(device, x, context, &[d_gate], KeptLow::NONE, Some(share))?;
        device.add(dx, share)
    }
}
