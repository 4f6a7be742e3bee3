//! One layer of a decoder: a mixer, then optionally a feed-forward block. Each adds to the residual stream.
//!
//! A layer either keeps its activations for the backward, or recomputes them there (gradient checkpointing).

use fthost_backend::{Buf, Device, Result};

use crate::blocks::experts::RoutedExpertsSpec;
use crate::blocks::{FeedForward, FeedForwardBackward, FeedForwardSpec, NormSpec, Pass, Residual, Rope, RopeSpec};
use crate::error::device_error;
use crate::loader::Loader;
use crate::mixers::{CacheSize, CachedMixer, Mixer, MixerActivations, MixerSetup, MixerSpec, SlotMappings};

/// The settings of one layer. The layers of a model may differ in all of them.
#[derive(Clone, Debug)]
pub(crate) struct LayerSpec {
    /// The norm of the mixer's input.
    pub mixer_norm: NormSpec,
    pub mixer: MixerSpec,
    pub rope: Option<RopeSpec>,
    pub feed_forward: Option<FeedForwardSpec>,
}

impl LayerSpec {
    pub fn routed_experts(&self) -> Option<RoutedExpertsSpec> {
        match self.feed_forward? {
            FeedForwardSpec::Experts(block) => Some(block.routed),
            FeedForwardSpec::Gemma(block) => Some(block.experts?.routed),
            FeedForwardSpec::Mlp(_) => None,
        }
    }
}

pub(crate) struct Layer {
    mixer: Box<dyn Mixer>,
    feed_forward: Option<Box<dyn FeedForward>>,
    /// The factor on the whole stream after the layer, which Gemma 4 has.
    scalar: Option<f32>,
}

/// What a layer's backward needs from its forward.
pub(crate) struct LayerActivations<'a> {
    mixer: Box<dyn MixerActivations + 'a>,
    /// The residual stream between the two blocks, and the second block's backward, if the layer has that block.
    feed_forward: Option<(Residual, Box<dyn FeedForwardBackward + 'a>)>,
}

/// The buffers that a layer's blocks write, if it keeps nothing. The stream that it returns is in both of them.
#[derive(Clone, Copy)]
pub(crate) struct LayerOutputs {
    /// The buffer for the stream between the two blocks. One serves all layers, since each reads its input first.
    pub mlp_input: Buf,
    pub y: Buf,
}

/// A layer together with its mixer's cache for sampling.
pub(crate) struct CachedLayer<'a> {
    pub mixer: Box<dyn CachedMixer + 'a>,
    layer: &'a Layer,
}

/// Loads a tensor of one value, and returns that value. In a dry run it is zero.
fn load_scalar(loader: &mut Loader, name: &str) -> fthost_types::Result<f32> {
    let buf = loader.vector(name, 1)?;
    // transformers holds it as a buffer, and does not count it among the parameters.
    loader.parameters -= 1;
    Ok(loader.device.read(buf).map_err(device_error)?[0])
}

impl Layer {
    /// Loads the layer called `name`. `rope` is the loaded table of `spec.rope`. `scalar_name` is the tensor
    /// that holds the factor on the layer's output, if there is one.
    pub fn load(
        loader: &mut Loader,
        spec: &LayerSpec,
        name: &str,
        hidden_size: usize,
        rope: Option<Rope>,
        scalar_name: Option<&str>,
    ) -> fthost_types::Result<Self> {
        let norm = spec.mixer_norm.load_in(loader, name, hidden_size)?;
        let mixer = spec.mixer.load(loader, MixerSetup { layer: name, hidden_size, norm, rope })?;
        let feed_forward = match &spec.feed_forward {
            Some(block) => Some(block.load(loader, name, hidden_size)?),
            None => None,
        };
        let scalar = scalar_name.map(|scalar| load_scalar(loader, &format!("{name}.{scalar}"))).transpose()?;
        Ok(Self { mixer, feed_forward, scalar })
    }

    pub fn has_feed_forward(&self) -> bool {
        self.feed_forward.is_some()
    }

    /// Completes `x`, and returns the stream after the layer. It keeps nothing.
    pub fn forward(&self, device: &mut Device, pass: &Pass, x: Residual, outputs: LayerOutputs) -> Result<Residual> {
        self.run_blocks(device, pass, x, outputs, |device, y| self.mixer.forward(device, pass, x, Some(y)).map(drop))
    }

    /// Completes `x`, and returns the stream after the layer, in `y`. It leaves the activations on the stack.
    pub fn forward_keeping<'a>(
        &'a self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Residual,
        y: Buf,
    ) -> Result<(Residual, LayerActivations<'a>)> {
        let Some(mlp) = &self.feed_forward else {
            let mixer = self.mixer.forward(device, pass, x, Some(y))?;
            return Ok((self.scaled(device, x.plus(y))?, LayerActivations { mixer, feed_forward: None }));
        };
        let mixer_output = device.push_like(y)?;
        let mixer = self.mixer.forward(device, pass, x, Some(mixer_output))?;
        let kept = mlp.forward_keeping(device, pass, x.plus(mixer_output), y)?;
        let mlp_input = Residual::complete(mixer_output);
        let output = self.scaled(device, mlp_input.plus(y))?;
        Ok((output, LayerActivations { mixer, feed_forward: Some((mlp_input, kept)) }))
    }

    /// Repeats as much of the forward as the backward needs, and pushes the activations.
    fn recompute<'a>(&'a self, device: &mut Device, pass: &Pass<'a>, x: Buf) -> Result<LayerActivations<'a>> {
        let mixer_output = if self.has_feed_forward() { Some(device.push_like(x)?) } else { None };
        let x = Residual::complete(x);
        let mixer = self.mixer.forward(device, pass, x, mixer_output)?;
        let backward = self.feed_forward.as_deref().map(FeedForward::recomputing);
        Ok(LayerActivations { mixer, feed_forward: mixer_output.map(|output| x.plus(output)).zip(backward) })
    }

    /// Turns `dx` from the gradient for the layer's output into that for its input, and adds to the gradients of the
    /// trained weights. Without `propagate`, it leaves out the work that only `dx` needs.
    pub fn backward<'a>(
        &'a self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Buf,
        dx: Buf,
        kept: Option<LayerActivations<'a>>,
        propagate: bool,
    ) -> Result {
        if let Some(scalar) = self.scalar {
            device.scale(dx, scalar)?;
        }
        device.scope(|device| {
            let activations = match kept {
                Some(kept) => kept,
                None => self.recompute(device, pass, x)?,
            };
            if let Some((mlp_input, feed_forward)) = activations.feed_forward {
                feed_forward.backward(device, pass, mlp_input, dx)?;
            }
            activations.mixer.backward(device, pass, x, dx, propagate)
        })
    }

    /// Pushes an empty cache for sampling.
    pub fn push_cache(&self, device: &mut Device, size: CacheSize) -> Result<CachedLayer<'_>> {
        Ok(CachedLayer { mixer: self.mixer.push_cache(device, size)?, layer: self })
    }

    /// Runs the layer and keeps nothing. `run_mixer` gets the buffer for the mixer's output.
    fn run_blocks(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Residual,
        LayerOutputs { mlp_input, y }: LayerOutputs,
        run_mixer: impl FnOnce(&mut Device, Buf) -> Result,
    ) -> Result<Residual> {
        let Some(mlp) = &self.feed_forward else {
            device.scope(|device| run_mixer(device, y))?;
            return self.scaled(device, x.plus(y));
        };
        device.scope(|device| run_mixer(device, mlp_input))?;
        let between = x.plus(mlp_input);
        mlp.forward(device, pass, between, y)?;
        self.scaled(device, between.plus(y))
    }

    /// Multiplies the stream after the last block by the layer's scalar, if it has one.
    fn scaled(&self, device: &mut Device, stream: Residual) -> Result<Residual> {
        let Some(scalar) = self.scalar else { return Ok(stream) };
        let complete = stream.finish(device)?;
        device.scale(complete, scalar)?;
        Ok(Residual::complete(complete))
    }
}

impl CachedLayer<'_> {
    /// Works like [`Layer::forward`], for tokens that continue what the cache holds, and adds them to it.
    pub fn forward(
        &self,
        device: &mut Device,
        pass: &Pass,
        mappings: &SlotMappings,
        x: Residual,
        outputs: LayerOutputs,
    ) -> Result<Residual> {
        self.layer.run_blocks(device, pass, x, outputs, |device, y| self.mixer.forward(device, pass, mappings, x, y))
    }
}
