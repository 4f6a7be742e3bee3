//! Gemma's feed-forward block: an MLP between two norms. In Gemma 4, experts may run beside the MLP, and the gate
//! of a per-layer input may follow.

use std::ops::Range;

use fthost_backend::{Buf, Device, Result, chunk_ranges};

use super::feed_forward::{FeedForward, FeedForwardBackward};
use super::gemma_experts::{GemmaExperts, GemmaExpertsActivations, GemmaExpertsSpec};
use super::linear::LinearContext;
use super::mlp::{Mlp, MlpActivations, MlpSpec};
use super::norm::{NormSpec, RmsNorm};
use super::pass::Pass;
use super::per_layer_inputs::{PerLayerGate, PerLayerInputsSpec};
use super::residual::Residual;
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GemmaFeedForwardSpec {
    /// The index of the block's layer, which picks its per-layer input.
    pub layer_index: usize,
    pub input_norm: NormSpec,
    pub mlp: MlpSpec,
    pub experts: Option<GemmaExpertsSpec>,
    pub output_norm: NormSpec,
    pub per_layer_inputs: Option<PerLayerInputsSpec>,
}

/// y = u + per_layer_gate(x + u), where u = output_norm(mlp(input_norm(x))). With experts, `output_norm` reads
/// their sum with the MLP instead. The block works on a chunk of tokens at a time.
struct GemmaFeedForward {
    input_norm: RmsNorm,
    mlp: Mlp,
    experts: Option<GemmaExperts>,
    output_norm: RmsNorm,
    per_layer_gate: Option<PerLayerGate>,
}

/// What the backward of one chunk needs from its forward.
#[derive(Clone, Copy)]
struct ChunkActivations {
    mlp: MlpActivations,
    /// The backward of the norm after the MLP needs this, so recomputing a chunk repeats `down_proj` too.
    mlp_output: Buf, // [tokens, hidden]
    experts: Option<GemmaExpertsActivations>,
}

struct GemmaFeedForwardBackward<'a> {
    block: &'a GemmaFeedForward,
    /// The activations of each chunk, or none if the backward recomputes them.
    kept: Vec<ChunkActivations>,
}

/// The block's inputs for one chunk of tokens.
#[derive(Clone, Copy)]
struct Chunk<'a> {
    x: Residual,
    context: LinearContext<'a>,
    per_layer_inputs: Option<Buf>,
}

impl<'a> Chunk<'a> {
    fn new(pass: &Pass<'a>, x: Residual, rows: Range<usize>) -> Self {
        Self {
            x: x.slice(rows.clone()),
            context: pass.linear.slice(rows.clone()),
            per_layer_inputs: pass.per_layer_inputs.map(|inputs| inputs.slice(rows)),
        }
    }

    fn tokens(&self) -> usize {
        self.x.buf.rows()
    }
}

impl GemmaFeedForwardSpec {
    pub fn load(
        &self,
        loader: &mut Loader,
        layer: &str,
        hidden_size: usize,
    ) -> fthost_types::Result<Box<dyn FeedForward>> {
        let input_norm = self.input_norm.load_in(loader, layer, hidden_size)?;
        let mlp = Mlp::load(loader, &self.mlp, layer, hidden_size)?;
        let output_norm = self.output_norm.load_in(loader, layer, hidden_size)?;
        let per_layer_gate = match self.per_layer_inputs {
            Some(spec) => Some(PerLayerGate::load(loader, spec, layer, self.layer_index, hidden_size)?),
            None => None,
        };
        let experts = self.experts.map(|spec| GemmaExperts::load(loader, spec, layer, hidden_size)).transpose()?;
        Ok(Box::new(GemmaFeedForward { input_norm, mlp, experts, output_norm, per_layer_gate }))
    }
}

impl GemmaFeedForward {
    fn push_activations(&self, device: &mut Device, chunk: Chunk) -> Result<ChunkActivations> {
        let mlp = self.mlp.push_activations(device, chunk.context, chunk.tokens())?;
        let mlp_output = self.mlp.push_output(device, chunk.tokens())?;
        let experts = self.experts.as_ref().map(|experts| experts.push_activations(device, mlp_output)).transpose()?;
        Ok(ChunkActivations { mlp, mlp_output, experts })
    }

    /// Fills `activations` from h = input_norm(x).
    fn compute(&self, device: &mut Device, chunk: Chunk, h: Buf, activations: ChunkActivations) -> Result {
        let ChunkActivations { mlp, mlp_output, .. } = activations;
        device.scope(|device| self.mlp.forward(device, h, chunk.context, mlp_output, Some(mlp)))?;
        if let Some((experts, of_experts)) = self.experts.as_ref().zip(activations.experts) {
            experts.forward(device, chunk.context, chunk.x.buf, of_experts)?;
        }
        Ok(())
    }

    /// Returns the input of `output_norm`. With experts, it pushes that.
    fn unnormed_output(&self, device: &mut Device, chunk: Chunk, activations: ChunkActivations) -> Result<Buf> {
        match self.experts.as_ref().zip(activations.experts) {
            Some((experts, of_experts)) => experts.push_sum(device, chunk.context, of_experts, activations.mlp_output),
            None => Ok(activations.mlp_output),
        }
    }

    fn forward_chunk(&self, device: &mut Device, chunk: Chunk, activations: ChunkActivations, y: Buf) -> Result {
        let h = self.input_norm.bound(chunk.context.params).forward_residual(device, chunk.x)?;
        self.compute(device, chunk, h, activations)?;
        let unnormed = self.unnormed_output(device, chunk, activations)?;
        self.output_norm.bound(chunk.context.params).forward_into(device, unnormed, y)?;
        if let Some((gate, inputs)) = self.per_layer_gate.as_ref().zip(chunk.per_layer_inputs) {
            let stream = device.push_like(y)?;
            device.copy(stream, y)?;
            device.add(stream, chunk.x.buf)?;
            let gate_output = gate.forward(device, chunk.context, stream, inputs)?;
            device.add(y, gate_output)?;
        }
        Ok(())
    }

    fn backward_chunk(&self, device: &mut Device, chunk: Chunk, kept: Option<ChunkActivations>, dx: Buf) -> Result {
        let h = self.input_norm.bound(chunk.context.params).forward_residual(device, chunk.x)?;
        let x = chunk.x.buf;
        let activations = match kept {
            Some(kept) => kept,
            None => {
                let recomputed = self.push_activations(device, chunk)?;
                self.compute(device, chunk, h, recomputed)?;
                recomputed
            }
        };
        let unnormed = self.unnormed_output(device, chunk, activations)?;
        if let Some((gate, inputs)) = self.per_layer_gate.as_ref().zip(chunk.per_layer_inputs) {
            device.scope(|device| {
                let stream = self.output_norm.bound(chunk.context.params).forward(device, unnormed)?;
                device.add(stream, x)?;
                gate.backward(device, chunk.context, stream, inputs, dx)
            })?;
        }
        let grad = self.output_norm.bound(chunk.context.params).backward(device, unnormed, dx)?;
        if let Some((experts, of_experts)) = self.experts.as_ref().zip(activations.experts) {
            experts.backward(device, chunk.context, x, of_experts, grad, dx)?;
            experts.mlp_norm_backward(device, chunk.context, activations.mlp_output, grad)?;
        }
        let dh = self.mlp.backward(device, h, chunk.context, grad, Some(activations.mlp))?;
        self.input_norm.bound(chunk.context.params).backward_adding(device, x, dh, dx)
    }
}

impl FeedForward for GemmaFeedForward {
    fn forward(&self, device: &mut Device, pass: &Pass, x: Residual, y: Buf) -> Result {
        for rows in chunk_ranges(0..y.rows(), pass.mlp_chunk_tokens) {
            let chunk = Chunk::new(pass, x, rows.clone());
            device.scope(|device| {
                let activations = self.push_activations(device, chunk)?;
                self.forward_chunk(device, chunk, activations, y.slice(rows))
            })?;
        }
        Ok(())
    }

    fn forward_keeping(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Residual,
        y: Buf,
    ) -> Result<Box<dyn FeedForwardBackward + '_>> {
        let mut kept = Vec::new();
        for rows in chunk_ranges(0..y.rows(), pass.mlp_chunk_tokens) {
            let chunk = Chunk::new(pass, x, rows.clone());
            let activations = self.push_activations(device, chunk)?;
            device.scope(|device| self.forward_chunk(device, chunk, activations, y.slice(rows)))?;
            kept.push(activations);
        }
        Ok(Box::new(GemmaFeedForwardBackward { block: self, kept }))
    }

    fn recomputing(&self) -> Box<dyn FeedForwardBackward + '_> {
        Box::new(GemmaFeedForwardBackward { block: self, kept: Vec::new() })
    }
}

impl FeedForwardBackward for GemmaFeedForwardBackward<'_> {
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Residual, dx: Buf) -> Result {
        for (index, rows) in chunk_ranges(0..dx.rows(), pass.mlp_chunk_tokens).enumerate() {
            let chunk = Chunk::new(pass, x, rows.clone());
            let kept = self.kept.get(index).copied();
            device.scope(|device| self.block.backward_chunk(device, chunk, kept, dx.slice(rows)))?;
        }
        Ok(())
    }
}
