use std::hash::Hasher;

use fthost_backend::{Buf, Costs, DType, Device, DryRun, Result};
use fthost_types::{Offload, Strategy};

use crate::blocks::{Head, Linear, LinearContext, Pass, RmsNorm, SlotMapping};
use crate::double_buffer::DoubleBuffer;
use crate::families::Body;
use crate::layer::Layer;
use crate::loader::{LinearInfo, Loader};
use crate::{BaseModel, Inputs, ParamBindings, Storage, Weight, device_error};

/// A model of any family, on a device.
pub struct Model {
    embed_tokens: Weight,  // [vocab, hidden]
    rope_frequencies: Buf, // [1, pairs], where Mamba-2 has no pairs
    pub(crate) layers: Vec<Layer>,
    pub(crate) head: Head,
    /// The linear layers that may take LoRA, in the order of transformers' modules.
    pub(crate) linears: Vec<LinearInfo>,
    residual: DType,
    offload: Offload,
    /// The layers' weights, if they are offloaded.
    streamed: Option<DoubleBuffer>,
    pub parameters: u64,
    /// Of all the weights as they are stored. A dry run reads none.
    pub weights_hash: u64,
    /// Tensors in the checkpoint that the config has no place for.
    pub unused_tensors: Vec<String>,
    /// The names and the stored shapes of the others.
    pub(crate) contents: Vec<(String, Vec<usize>)>,
}

/// Each holds the largest layer, as a dry run finds it.
fn allocate_weight_buffers(loader: &mut Loader, model: &BaseModel) -> fthost_types::Result<DoubleBuffer> {
    let layers = model.spec.trunk.layers;
    let mut dry = DryRun::device(Costs::CPU);
    let mut largest = 0;
    let rehearsal = &mut Loader::new(&mut dry, model, loader.storage);
    for index in 0..layers {
        let before = rehearsal.device.used().frozen;
        Layer::load(rehearsal, &model.spec, index)?;
        largest = largest.max(rehearsal.device.used().frozen - before);
    }
    let mut room = || loader.device.frozen([largest / 4, 1], DType::U32).map_err(device_error);
    let buffers = [room()?, room()?];
    DoubleBuffer::new(loader.device, buffers, layers).map_err(device_error)
}

impl Model {
    pub fn load(device: &mut Device, model: &BaseModel, storage: Storage) -> fthost_types::Result<Self> {
        let config = &model.spec;
        let loader = &mut Loader::new(device, model, storage);
        let trunk = &config.trunk;
        let names = config.trunk.names;
        let rope_frequencies = loader.constant(match &config.body {
            Body::Transformer(body) => &body.rope_frequencies,
            Body::Mamba2(_) => &[],
        })?;
        let table = [trunk.vocab_size, trunk.hidden_size];
        let embed_tokens = loader.exact_matrix(&format!("{}.weight", names.embeddings), table)?;
        let streamed = (storage.offload == Offload::All).then(|| allocate_weight_buffers(loader, model)).transpose()?;
        let mut layers = Vec::new();
        for index in 0..trunk.layers {
            loader.device.place_frozen(streamed.as_ref().map(|turns| turns.claim(index)));
            layers.push(Layer::load(loader, config, index)?);
            let offload = |turns: &DoubleBuffer| {
                loader.device.wait_transfers().and_then(|()| turns.offload(loader.device, index))
            };
            streamed.iter().try_for_each(offload).map_err(device_error)?;
        }
        loader.device.place_frozen(None);
        loader.device.wait_transfers().map_err(device_error)?;
        let norm = RmsNorm::load(loader, names.norm, trunk.hidden_size, trunk.norm_eps)?;
        let lm_head = match trunk.tie_word_embeddings && !model.is_untied() {
            true => embed_tokens,
            false => loader.exact_matrix(&format!("{}.weight", names.head), table)?,
        };
        Ok(Self {
            embed_tokens,
            rope_frequencies,
            layers,
            head: Head { norm, lm_head: Linear::from_weight(loader, names.head.to_owned(), lm_head) },
            linears: std::mem::take(&mut loader.linears),
            residual: if trunk.residual_in_fp32 { DType::F32 } else { storage.activations },
            offload: storage.offload,
            streamed,
            contents: std::mem::take(&mut loader.contents),
            parameters: loader.parameters,
            weights_hash: loader.hash.finish(),
            unused_tensors: loader.unused.iter().map(|name| (*name).to_owned()).collect(),
        })
    }

    pub fn embedding_parameters(&self) -> u64 {
        self.embed_tokens.value.elements() as u64
    }

    pub fn vocab_size(&self) -> usize {
        self.embed_tokens.value.rows()
    }

    pub(crate) fn head_name(&self) -> &str {
        &self.head.lm_head.name
    }

    pub(crate) fn push_residual(&self, device: &mut Device, tokens: usize) -> Result<Buf> {
        device.push([tokens, self.embed_tokens.value.cols()], self.residual)
    }

    /// Waits for what is offloaded of layer `index`, and starts on that of `next`, which need not exist.
    fn reach(&self, device: &mut Device, inputs: Option<&DoubleBuffer>, index: usize, next: usize) -> Result {
        let mut offloaded = self.streamed.iter().chain(inputs);
        offloaded.clone().try_for_each(|turns| turns.fetch(device, index))?;
        device.wait_transfers()?;
        offloaded.try_for_each(|turns| turns.fetch(device, next))
    }

    /// Pushes what the layers share, and the first one's input.
    fn embed<'a>(
        &self,
        device: &mut Device,
        params: &'a ParamBindings,
        inputs: &'a Inputs,
        strategy: &Strategy,
    ) -> Result<(Pass<'a>, Buf)> {
        let tokens = inputs.ids.rows();
        let angles = device.push([tokens, 2 * self.rope_frequencies.cols()], DType::F32)?;
        if angles.cols() > 0 {
            device.rope_angles(angles, inputs.rope_positions, self.rope_frequencies)?;
        }
        let x = self.push_residual(device, tokens)?;
        device.gather(x, self.embed_tokens.value, inputs.ids)?;
        let row_lens = &inputs.row_lens;
        let mlp_chunk = strategy.mlp_chunk_tokens;
        Ok((
            Pass {
                row_lens,
                positions: inputs.positions,
                angles,
                linear: LinearContext { params, dropout_seeds: None },
                mlp_chunk,
                cache: None,
            },
            x,
        ))
    }

    /// Pushes the last layer's output, without dropout. With a cache, which has a part for each layer, the tokens join it.
    pub(crate) fn hidden(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        strategy: &Strategy,
        cache: Option<(&[[Buf; 2]], &SlotMapping)>,
    ) -> Result<Buf> {
        let (pass, mut x) = self.embed(device, params, inputs, strategy)?;
        let mut y = device.push_like(x)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let cache = cache.map(|(parts, slot_mapping)| (parts[index], slot_mapping));
            self.reach(device, None, index, index + 1)?;
            layer.forward(device, &Pass { cache, ..pass }, x, y, false)?;
            (x, y) = (y, x);
        }
        Ok(x)
    }

    /// Writes `inputs.log_probs`. It needs less memory than `forward_backward`.
    pub fn forward(&self, device: &mut Device, params: &ParamBindings, inputs: &Inputs, strategy: &Strategy) -> Result {
        device.scope(|device| {
            let x = self.hidden(device, params, inputs, strategy, None)?;
            self.head.score(device, params, inputs, x, None, strategy.loss_chunk_tokens)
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
        device.scope(|device| {
            let (pass, mut x) = self.embed(device, params, inputs, strategy)?;
            let pass = &Pass { linear: LinearContext { params, dropout_seeds: Some(inputs.dropout_seeds) }, ..pass };
            let stored = match self.offload {
                Offload::None => None,
                _ => Some(
                    device.push_like(x).and_then(|other| DoubleBuffer::new(device, [x, other], self.layers.len()))?,
                ),
            };
            let mut saved = Vec::with_capacity(self.layers.len());
            for (index, layer) in self.layers.iter().enumerate() {
                self.reach(device, None, index, index + 1)?;
                let y = match &stored {
                    Some(turns) => turns.offload(device, index).map(|()| turns.claim(index + 1)),
                    None => device.push_like(x),
                }?;
                saved.push((x, layer.forward(device, pass, x, y, index < strategy.kept_layers)?));
                x = y;
            }

            let dx = device.push_like(x)?;
            self.head.score(device, params, inputs, x, Some(dx), strategy.loss_chunk_tokens)?;
            device.wait_transfers()?;
            for (index, (layer, (x, kept))) in self.layers.iter().zip(saved).enumerate().rev() {
                self.reach(device, stored.as_ref(), index, index.wrapping_sub(1))?;
                layer.backward(device, pass, x, dx, kept, index > 0)?;
            }
            Ok(())
        })
    }
}
