//! A model's frozen weights on a device, and the forward and backward passes over all of its layers.

mod loading;
mod offloading;
mod predictions;

use std::collections::BTreeMap;

use fthost_backend::{Buf, DType, Device, Error, Result};
use fthost_types::{Offload, Strategy};

pub use self::predictions::TopTokens;
use crate::batch::{HeadOutput, Inputs};
use crate::blocks::{
    Embedding, Head, LinearContext, Pass, PerLayerEmbedding, Residual, RopeTables, SharedKv, add_neftune_noise,
};
use crate::double_buffer::DoubleBuffer;
use crate::layer::{CachedLayer, Layer, LayerOutputs};
use crate::loader::LinearInfo;
use crate::mixers::{CacheBatch, CacheSize, SlotMappings};
use crate::params::ParamBindings;
use crate::replacements::ReplaceableModule;

/// The frozen weights of a model of any family. It knows no adapter: each pass is given its [`ParamBindings`].
pub struct Model {
    embed_tokens: Embedding, // [vocab, hidden]
    per_layer_embedding: Option<PerLayerEmbedding>,
    rope_tables: RopeTables,
    layers: Vec<Layer>,
    /// The width of the keys of each layer that stores them for later layers.
    shared_kv_widths: BTreeMap<usize, usize>,
    pub(crate) head: Head,
    /// The type of the activations, and of the copies of LoRA's matrices that a pass computes with.
    pub activations: DType,
    residual_dtype: DType,
    offload: Offload,
    /// The buffers through which the layers' weights are streamed, if they are offloaded.
    weight_buffers: Option<DoubleBuffer>,
    /// The linear layers that may take LoRA, in the order of transformers' modules.
    pub(crate) linears: Vec<LinearInfo>,
    /// For each layer, the number of `linears` in it and in the layers before it.
    linears_through_layer: Vec<usize>,
    /// The modules whose weights a pass can replace with trained ones.
    pub(crate) replaceable: Vec<ReplaceableModule>,
    /// The name and the stored shape of each tensor, in the order of loading.
    pub(crate) loaded_tensors: Vec<(String, Vec<usize>)>,
    /// The tensors that are stored quantized and held as floats, apart from those that an adapter is merged into.
    pub dequantized_tensors: Vec<String>,
    /// Whether any layer's routed experts are held in a float type.
    pub has_unquantized_experts: bool,
    pub parameters: u64,
    /// The hash of all the weights as they are stored. A dry run reads none, so there it means nothing.
    pub weights_hash: u64,
    /// The tensors in the weight files that the config has no place for.
    pub unused_tensors: Vec<String>,
}

impl Model {
    pub fn embedding_parameters(&self) -> u64 {
        let per_layer = self.per_layer_embedding.as_ref().map_or(0, |embedding| embedding.table.parameters());
        self.embed_tokens.parameters() + per_layer
    }

    /// Whether any layer is a mixture of experts.
    pub fn has_routed_experts(&self) -> bool {
        self.linears.iter().any(|linear| linear.id.experts.is_some())
    }

    pub fn vocab_size(&self) -> usize {
        self.embed_tokens.vocab_size()
    }

    /// The most tokens that a sequence of `len` can grow to while its cache stays valid, if there is a limit.
    /// Past it, longrope gives all of the sequence's tokens other angles.
    pub fn longest_with_same_cache(&self, len: usize) -> Option<usize> {
        self.rope_tables.longest_with_same_frequencies(len)
    }

    pub(crate) fn head_name(&self) -> &str {
        self.head.name
    }

    /// Writes `inputs.log_probs`. It needs less memory than [`Self::forward_backward`].
    pub fn forward(&self, device: &mut Device, params: &ParamBindings, inputs: &Inputs, strategy: &Strategy) -> Result {
        self.forward_with_head(device, params, inputs, strategy, |device, x| {
            self.run_head(device, params, inputs, strategy, x, None)
        })
    }

    /// Writes `inputs.log_probs`, and adds the gradient of `-Σ weights · log_probs` to every trained weight's.
    pub fn forward_backward(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
    ) -> Result {
        self.forward_backward_with_head(device, params, inputs, strategy, |device, x, dx| {
            self.run_head(device, params, inputs, strategy, x, Some(dx))
        })
    }

    /// Works like [`Self::forward_backward`], for weights that depend on the outputs. The head runs twice: first it
    /// writes `inputs.log_probs`, from which `write_weights` fills `inputs.weights`, and then it starts the backward.
    pub fn forward_loss_backward(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        write_weights: impl FnOnce(&mut Device) -> Result,
    ) -> Result {
        self.forward_backward_with_head(device, params, inputs, strategy, |device, x, dx| {
            self.run_head(device, params, inputs, strategy, x, None)?;
            write_weights(device)?;
            self.run_head(device, params, inputs, strategy, x, Some(dx))
        })
    }

    /// Runs the head that `inputs` asks for on the last layer's output `x`. Training passes `dx` for its gradient.
    fn run_head(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        x: Buf,
        dx: Option<Buf>,
    ) -> Result {
        let chunk_tokens = strategy.loss_chunk_tokens;
        match (inputs.output, &params.value_head) {
            (HeadOutput::LogProbs, _) => self.head.cross_entropy(device, params, inputs, x, dx, chunk_tokens),
            (HeadOutput::Rewards, Some(head)) => {
                head.rewards(device, &self.head.norm.bound(params), inputs, x, dx, chunk_tokens)
            }
            (HeadOutput::Rewards, None) => Err(Error::Unavailable("the model has no value head".to_owned())),
        }
    }

    /// Runs the layers forward, and gives the last one's output to `head`.
    fn forward_with_head(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        head: impl FnOnce(&mut Device, Buf) -> Result,
    ) -> Result {
        device.scope(|device| {
            let x = self.push_hidden_states(device, params, inputs, strategy, |device, pass, index, x, outputs| {
                self.layers[index].forward(device, pass, x, outputs)
            })?;
            head(device, x)
        })
    }

    /// Runs the layers forward and backward. In between, `head` gets the last layer's output, and a buffer to which it
    /// writes the loss's gradient for that output.
    fn forward_backward_with_head(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        head: impl FnOnce(&mut Device, Buf, Buf) -> Result,
    ) -> Result {
        device.scope(|device| {
            let linear = LinearContext { params, dropout_seeds: inputs.layer_dropout() };
            let mut pass = self.start_pass(device, linear, inputs, strategy)?;
            pass.shared_kv.push_grads(device)?;
            let pass = &pass;
            let embeddings = self.push_embeddings(device, params, inputs)?;
            // The layers that keep nothing share this buffer for the stream between their two blocks.
            let mlp_input = device.push_like(embeddings)?;

            // Every layer's input is saved for the backward: on the stack, or else in the offload store.
            let mut input_buffers = None;
            if self.offload != Offload::None {
                let odd = device.push_like(embeddings)?;
                input_buffers = Some(DoubleBuffer::new(device, [embeddings, odd], self.layers.len())?);
            }
            let mut saved = Vec::with_capacity(self.layers.len());
            let mut x = Residual::complete(embeddings);
            for (index, layer) in self.layers.iter().enumerate() {
                self.wait_and_prefetch(device, None, index, self.layer_after(index))?;
                let y = if let Some(buffers) = &input_buffers {
                    // The copy runs beside the layer, so it cannot wait for the layer's norm to complete the input.
                    x = Residual::complete(x.finish(device)?);
                    buffers.offload(device, index)?;
                    buffers.claim(index + 1)
                } else {
                    device.push_like(embeddings)?
                };
                let (output, kept) = if index < strategy.kept_layers {
                    let (output, kept) = layer.forward_keeping(device, pass, x, y)?;
                    (output, Some(kept))
                } else {
                    (layer.forward(device, pass, x, LayerOutputs { mlp_input, y })?, None)
                };
                saved.push((x.buf, kept));
                x = output;
            }

            let x = x.finish(device)?;
            // Nothing is pending any more, so the shared buffer is free for the stream's gradient.
            let dx = mlp_input;
            head(device, x, dx)?;
            device.wait_transfers()?;
            for (index, (x, kept)) in saved.into_iter().enumerate().rev() {
                self.wait_and_prefetch(device, input_buffers.as_ref(), index, index.checked_sub(1))?;
                // With LoRA alone, nothing before the first layer's projections is trained.
                let propagate = index > 0 || !params.replacements.is_empty();
                self.layers[index].backward(device, pass, x, dx, kept, propagate)?;
            }
            self.embed_tokens.backward(device, params, inputs.token_ids(), dx)?;
            if let Some((embedding, d_inputs)) = self.per_layer_embedding.as_ref().zip(pass.per_layer_inputs) {
                embedding.backward(device, linear, inputs.token_ids(), d_inputs, strategy.mlp_chunk_tokens)?;
            }
            Ok(())
        })
    }

    /// Pushes an empty cache for each layer.
    pub(crate) fn push_caches(&self, device: &mut Device, size: CacheSize) -> Result<Vec<CachedLayer<'_>>> {
        self.layers.iter().map(|layer| layer.push_cache(device, size)).collect()
    }

    /// Pushes the last layer's output for tokens that continue what `caches` hold, and adds the tokens to them.
    pub(crate) fn forward_cached(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        caches: &[CachedLayer],
        batch: &CacheBatch,
    ) -> Result<Buf> {
        let mut mappings = SlotMappings::default();
        for layer in caches {
            layer.mixer.push_slot_mapping(device, batch, &mut mappings)?;
        }
        self.push_hidden_states(device, params, inputs, strategy, |device, pass, index, x, outputs| {
            caches[index].forward(device, pass, &mappings, x, outputs)
        })
    }

    /// Pushes the last layer's output. `run_layer` gets a layer's index, its input and its outputs.
    fn push_hidden_states(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        run_layer: impl Fn(&mut Device, &Pass, usize, Residual, LayerOutputs) -> Result<Residual>,
    ) -> Result<Buf> {
        let linear = LinearContext { params, dropout_seeds: inputs.layer_dropout() };
        let pass = self.start_pass(device, linear, inputs, strategy)?;
        let mut x = Residual::complete(self.push_embeddings(device, params, inputs)?);
        let mut y = device.push_like(x.buf)?;
        device.scope(|device| {
            let needs_mlp_input = self.layers.iter().any(Layer::has_feed_forward);
            let mlp_input = self.push_residual(device, if needs_mlp_input { y.rows() } else { 0 })?;
            for index in 0..self.layers.len() {
                self.wait_and_prefetch(device, None, index, self.layer_after(index))?;
                let output = run_layer(device, &pass, index, x, LayerOutputs { mlp_input, y })?;
                y = x.buf;
                x = output;
            }
            x.finish(device)
        })
    }

    /// Pushes what the layers share during a pass.
    fn start_pass<'a>(
        &self,
        device: &mut Device,
        linear: LinearContext<'a>,
        inputs: &'a Inputs,
        strategy: &Strategy,
    ) -> Result<Pass<'a>> {
        let per_layer_inputs = match &self.per_layer_embedding {
            Some(embedding) => {
                Some(embedding.forward(device, linear, inputs.token_ids(), strategy.mlp_chunk_tokens)?)
            }
            None => None,
        };
        Ok(Pass {
            row_lens: &inputs.row_lens,
            positions: inputs.positions,
            rope_angles: self.rope_tables.push_angles(device, inputs)?,
            linear,
            mlp_chunk_tokens: strategy.mlp_chunk_tokens,
            per_layer_inputs,
            shared_kv: SharedKv::push(device, &self.shared_kv_widths, inputs.ids.rows(), self.activations)?,
        })
    }

    /// Pushes the first layer's input.
    fn push_embeddings(&self, device: &mut Device, params: &ParamBindings, inputs: &Inputs) -> Result<Buf> {
        let x = self.push_residual(device, inputs.ids.rows())?;
        self.embed_tokens.forward(device, params, inputs.token_ids(), x)?;
        add_neftune_noise(device, inputs, x)?;
        Ok(x)
    }

    /// Pushes a buffer with the width and the type of the residual stream.
    pub(crate) fn push_residual(&self, device: &mut Device, tokens: usize) -> Result<Buf> {
        device.push([tokens, self.embed_tokens.width()], self.residual_dtype)
    }
}
