//! LFM2's mixer: a short causal convolution with a multiplicative gate before it and another after it.

use fthost_backend::{Activation, Buf, Conv, DType, Device, Result};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};
use super::input_projection::InputProjection;
use super::interface::{CachedMixer, Mixer, MixerActivations, MixerSetup};
use super::recurrent_state::ConvCache;
use crate::blocks::{KeptLow, Linear, Pass, Residual, RmsNorm};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ShortConvSpec {
    /// The mixer's name, relative to its layer.
    pub name: &'static str,
    /// The number of tokens that the convolution covers.
    pub conv_kernel: usize,
    /// Whether the convolution and both projections have biases.
    pub bias: bool,
}

/// y = out(C · conv(B · u)), where B, C, u = in(norm(x)).
struct ShortConv {
    norm: RmsNorm,
    in_proj: Linear,        // [3 · hidden, hidden]
    conv_weight: Buf,       // [conv_kernel, hidden]
    conv_bias: Option<Buf>, // [1, hidden]
    out_proj: Linear,       // [hidden, hidden]
    activations: DType,
}

struct ShortConvActivations<'a> {
    mixer: &'a ShortConv,
    /// B, C and u, side by side.
    projected: Buf, // [tokens, 3 · hidden]
    convolved: Buf, // [tokens, hidden]
    in_low: KeptLow,
    out_low: KeptLow,
}

struct ShortConvWithCache<'a> {
    mixer: &'a ShortConv,
    cache: ConvCache,
}

impl ShortConvSpec {
    pub(super) fn load(&self, loader: &mut Loader, setup: MixerSetup) -> fthost_types::Result<Box<dyn Mixer>> {
        let MixerSetup { layer, hidden_size, norm, .. } = setup;
        let name = |part: &str| format!("{layer}.{}.{part}", self.name);
        Ok(Box::new(ShortConv {
            norm,
            in_proj: Linear::load(loader, name("in_proj"), [3 * hidden_size, hidden_size], self.bias)?,
            conv_weight: loader.conv_weight(&name("conv.weight"), hidden_size, self.conv_kernel)?,
            conv_bias: self.bias.then(|| loader.vector(&name("conv.bias"), hidden_size)).transpose()?,
            out_proj: Linear::load(loader, name("out_proj"), [hidden_size, hidden_size], self.bias)?,
            activations: loader.storage.activations,
        }))
    }
}

impl ShortConv {
    /// Pushes the activations, and fills them. `convolve` runs the convolution that it is given into a buffer.
    fn project_and_convolve(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Residual,
        convolve: impl FnOnce(&mut Device, &Conv, Buf) -> Result,
    ) -> Result<ShortConvActivations<'_>> {
        let tokens = x.buf.rows();
        let activations = ShortConvActivations {
            mixer: self,
            projected: self.in_proj.push_output(device, tokens)?,
            convolved: device.push(x.buf.shape(), self.activations)?,
            in_low: self.in_proj.push_low(device, pass.linear, tokens)?,
            out_low: KeptLow::NONE,
        };
        device.scope(|device| {
            let h = self.norm.bound(pass.linear.params).forward_residual(device, x)?;
            self.in_proj.forward(device, h, pass.linear, &[activations.projected], activations.in_low)
        })?;
        device.scope(|device| {
            let [b, _, u] = activations.split_projected();
            let conv_input = device.push_like(u)?;
            device.glu(conv_input, b, u, Activation::Identity)?;
            convolve(device, &self.conv_op(pass, conv_input), activations.convolved)
        })?;
        Ok(activations)
    }

    fn conv_op(&self, pass: &Pass, x: Buf) -> Conv {
        Conv { x, weight: self.conv_weight, bias: self.conv_bias, silu: false, positions: pass.positions }
    }
}

impl ShortConvActivations<'_> {
    /// Returns B, C and u.
    fn split_projected(&self) -> [Buf; 3] {
        self.projected.split_columns([self.convolved.cols(); 3])
    }

    /// Writes `y` from the result of the convolution.
    fn write_output(&self, device: &mut Device, pass: &Pass, y: Buf) -> Result {
        device.scope(|device| {
            let [_, c, _] = self.split_projected();
            let gated = device.push_like(self.convolved)?;
            device.glu(gated, c, self.convolved, Activation::Identity)?;
            self.mixer.out_proj.forward(device, gated, pass.linear, &[y], self.out_low)
        })
    }

    /// Runs the backward of all that follows `in_proj`, and replaces B, C and u with their gradients.
    fn backward_to_projected(&self, device: &mut Device, pass: &Pass, dy: Buf) -> Result {
        let [b, c, u] = self.split_projected();
        device.scope(|device| {
            let d_gated = device.push_like(self.convolved)?;
            let out_grads = self.mixer.out_proj.input_grad(device, pass.linear, &[dy], Some(d_gated))?;
            // This replaces C and convolved with their gradients, and d_gated with the input of `out_proj`.
            device.glu_backward(c, self.convolved, d_gated, Activation::Identity)?;
            let gated = d_gated;
            out_grads.accumulate(device, gated, self.out_low)
        })?;
        let d_convolved = self.convolved;

        device.scope(|device| {
            let d_conv_input = device.push_like(d_convolved)?;
            // Without an activation, the backward needs only the shape of the convolution's input, which u shares.
            device.conv_backward(&self.mixer.conv_op(pass, u), d_convolved, d_conv_input)?;
            device.glu_backward(b, u, d_conv_input, Activation::Identity)
        })
    }
}

impl Mixer for ShortConv {
    fn forward<'a>(
        &'a self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Residual,
        y: Option<Buf>,
    ) -> Result<Box<dyn MixerActivations + 'a>> {
        let mut activations = self.project_and_convolve(device, pass, x, |device, op, out| device.conv(op, out))?;
        if let Some(y) = y {
            activations.out_low = self.out_proj.push_low(device, pass.linear, y.rows())?;
            activations.write_output(device, pass, y)?;
        }
        Ok(Box::new(activations))
    }

    fn push_cache(&self, device: &mut Device, size: CacheSize) -> Result<Box<dyn CachedMixer + '_>> {
        let [conv_kernel, channels] = self.conv_weight.shape();
        let cache = ConvCache::push(device, size, channels, conv_kernel, self.activations)?;
        Ok(Box::new(ShortConvWithCache { mixer: self, cache }))
    }
}

impl MixerActivations for ShortConvActivations<'_> {
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Buf, dx: Buf, propagate: bool) -> Result {
        self.backward_to_projected(device, pass, dx)?;
        let d_projected = self.projected;

        let mixer = self.mixer;
        let projection = InputProjection { norm: mixer.norm, linear: &mixer.in_proj, low: self.in_low };
        projection.backward(device, pass, x, &[d_projected], propagate.then_some(dx))
    }
}

impl CachedMixer for ShortConvWithCache<'_> {
    fn fork(&self, device: &mut Device, from: usize, to: usize) -> Result {
        self.cache.fork(device, from, to)
    }

    fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        self.cache.push_slot_mapping(device, batch, mappings)
    }

    fn forward(&self, device: &mut Device, pass: &Pass, mappings: &SlotMappings, x: Residual, y: Buf) -> Result {
        let convolve = |device: &mut Device, op: &Conv, out| self.cache.conv(device, mappings, op, out);
        self.mixer.project_and_convolve(device, pass, x, convolve)?.write_output(device, pass, y)
    }
}
