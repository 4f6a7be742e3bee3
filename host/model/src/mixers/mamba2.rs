//! The Mamba-2 mixer: a short causal convolution, then a selective state-space scan.

use fthost_backend::{Activation, Buf, Conv, DType, Device, Result, Scan, ScanShape};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};
use super::input_projection::InputProjection;
use super::interface::{CachedMixer, Mixer, MixerActivations, MixerSetup};
use super::recurrent_state::RecurrentState;
use crate::blocks::{KeptLow, Linear, Pass, Residual, RmsNorm};
use crate::loader::{Loader, MatrixSpec};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mamba2Spec {
    /// The mixer's name, relative to its layer.
    pub name: &'static str,
    pub shape: ScanShape,
    /// The number of tokens that the convolution covers.
    pub conv_kernel: usize,
    /// The lowest and the highest time step Δ.
    pub time_step_limit: [f32; 2],
    pub gated_norm_eps: f32,
    /// Whether `in_proj` and `out_proj` have biases.
    pub use_bias: bool,
    pub use_conv_bias: bool,
}

/// y = out(gated_norm(silu(z) · scan(conv(xBC), dt))), where z, xBC, dt = in(norm(x)).
pub(super) struct Mamba2Mixer {
    norm: RmsNorm,
    in_proj: Linear,        // [inner + channels + heads, hidden]
    conv_weight: Buf,       // [conv_kernel, channels]
    conv_bias: Option<Buf>, // [1, channels]
    dt_bias: Buf,           // [1, heads]
    a_log: Buf,             // [1, heads]
    d: Buf,                 // [1, heads]
    gated_norm: RmsNorm,
    out_proj: Linear, // [hidden, inner]
    spec: Mamba2Spec,
    activations: DType,
}

struct Mamba2Activations<'a> {
    mixer: &'a Mamba2Mixer,
    z: Buf,         // [tokens, inner]
    xbc: Buf,       // [tokens, channels]
    dt: Buf,        // [tokens, heads]
    convolved: Buf, // [tokens, channels]
    scanned: Buf,   // [tokens, inner]
    in_low: KeptLow,
}

struct Mamba2WithCache<'a> {
    mixer: &'a Mamba2Mixer,
    state: RecurrentState,
}

impl Mamba2Spec {
    pub(super) fn load(&self, loader: &mut Loader, setup: MixerSetup) -> fthost_types::Result<Mamba2Mixer> {
        let MixerSetup { layer, hidden_size, norm, .. } = setup;
        let shape = self.shape;
        let mixer = format!("{layer}.{}", self.name);
        let name = |part: &str| format!("{mixer}.{part}");
        let in_proj_shape = [shape.inner() + shape.channels() + shape.heads, hidden_size];
        let out_proj = MatrixSpec { name: name("out_proj"), shape: [hidden_size, shape.inner()] };
        Ok(Mamba2Mixer {
            norm,
            in_proj: Linear::load(loader, name("in_proj"), in_proj_shape, self.use_bias)?,
            conv_weight: loader.conv_weight(&name("conv1d.weight"), shape.channels(), self.conv_kernel)?,
            conv_bias: self.use_conv_bias.then(|| loader.vector(&name("conv1d.bias"), shape.channels())).transpose()?,
            dt_bias: loader.vector(&name("dt_bias"), shape.heads)?,
            a_log: loader.vector(&name("A_log"), shape.heads)?,
            d: loader.vector(&name("D"), shape.heads)?,
            gated_norm: RmsNorm::load(loader, &name("norm"), shape.inner(), self.gated_norm_eps)?
                .in_groups(shape.groups),
            // PEFT refuses LoRA on `out_proj`, and so could not load such an adapter.
            out_proj: Linear::load_without_lora(loader, &[out_proj], self.use_bias)?,
            spec: *self,
            activations: loader.storage.activations,
        })
    }
}

impl Mamba2Mixer {
    /// Pushes the activations, and computes z, xBC and dt. The caller then runs the convolution and the scan.
    fn project(&self, device: &mut Device, pass: &Pass, x: Residual) -> Result<Mamba2Activations<'_>> {
        let tokens = x.buf.rows();
        // The scan takes no strided buffers, so each output has one of its own.
        let z = device.push([tokens, self.spec.shape.inner()], self.activations)?;
        let xbc = device.push([tokens, self.spec.shape.channels()], self.activations)?;
        let dt = device.push([tokens, self.spec.shape.heads], self.activations)?;
        let in_low = self.in_proj.push_low(device, pass.linear, tokens)?;
        let convolved = device.push_like(xbc)?;
        let scanned = device.push_like(z)?;
        device.scope(|device| {
            let h = self.norm.bound(pass.linear.params).forward_residual(device, x)?;
            self.in_proj.forward(device, h, pass.linear, &[z, xbc, dt], in_low)
        })?;
        Ok(Mamba2Activations { mixer: self, z, xbc, dt, convolved, scanned, in_low })
    }
}

impl Mamba2Activations<'_> {
    fn conv_op(&self, pass: &Pass) -> Conv {
        Conv {
            x: self.xbc,
            weight: self.mixer.conv_weight,
            bias: self.mixer.conv_bias,
            silu: true,
            positions: pass.positions,
        }
    }

    fn push_scan_scratch(&self, device: &mut Device) -> Result<Buf> {
        device.push(self.mixer.spec.shape.scratch(self.xbc.rows()), DType::F32)
    }

    fn scan_op(&self, pass: &Pass, scratch: Buf) -> Scan {
        Scan {
            shape: self.mixer.spec.shape,
            xbc: self.convolved,
            dt: self.dt,
            dt_bias: self.mixer.dt_bias,
            a_log: self.mixer.a_log,
            d: self.mixer.d,
            positions: pass.positions,
            dt_limits: self.mixer.spec.time_step_limit,
            scratch,
        }
    }

    /// Pushes silu(z) · scanned.
    fn push_gated(&self, device: &mut Device) -> Result<Buf> {
        let gated = device.push_like(self.scanned)?;
        device.glu(gated, self.z, self.scanned, Activation::Silu)?;
        Ok(gated)
    }

    /// Writes `y` from the result of the scan.
    fn write_output(&self, device: &mut Device, pass: &Pass, y: Buf) -> Result {
        device.scope(|device| {
            let gated = self.push_gated(device)?;
            let normed = self.mixer.gated_norm.bound(pass.linear.params).forward(device, gated)?;
            self.mixer.out_proj.forward(device, normed, pass.linear, &[y], KeptLow::NONE)
        })
    }
}

impl Mixer for Mamba2Mixer {
    fn forward<'a>(
        &'a self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Residual,
        y: Option<Buf>,
    ) -> Result<Box<dyn MixerActivations + 'a>> {
        let activations = self.project(device, pass, x)?;
        device.scope(|device| {
            device.conv(&activations.conv_op(pass), activations.convolved)?;
            let scratch = activations.push_scan_scratch(device)?;
            device.scan(&activations.scan_op(pass, scratch), activations.scanned)
        })?;
        if let Some(y) = y {
            activations.write_output(device, pass, y)?;
        }
        Ok(Box::new(activations))
    }

    fn push_cache(&self, device: &mut Device, size: CacheSize) -> Result<Box<dyn CachedMixer + '_>> {
        let Mamba2Spec { shape, conv_kernel, .. } = self.spec;
        let state_len = shape.inner() * shape.state;
        let state = RecurrentState::push(device, size, shape.channels(), conv_kernel, state_len, self.activations)?;
        Ok(Box::new(Mamba2WithCache { mixer: self, state }))
    }
}

impl MixerActivations for Mamba2Activations<'_> {
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Buf, dx: Buf, propagate: bool) -> Result {
        let mixer = self.mixer;
        device.scope(|device| {
            let gated = self.push_gated(device)?;
            let normed = mixer.gated_norm.bound(pass.linear.params).forward(device, gated)?;
            let grad = device.push_like(self.scanned)?;
            mixer.out_proj.backward(device, normed, pass.linear, &[dx], KeptLow::NONE, Some(grad))?;
            mixer.gated_norm.bound(pass.linear.params).backward_in_place(device, gated, grad)?;
            // This replaces z and scanned with their gradients.
            device.glu_backward(self.z, self.scanned, grad, Activation::Silu)
        })?;
        let dz = self.z;
        let d_scanned = self.scanned;

        // Nothing reads the convolution's output after the scan's backward, so its buffer takes the gradient for xBC.
        let d_xbc = self.convolved;
        device.scope(|device| {
            let d_dt = device.push_like(self.dt)?;
            device.scope(|device| {
                let d_convolved = device.push_like(self.convolved)?;
                let scratch = self.push_scan_scratch(device)?;
                device.scan_backward(&self.scan_op(pass, scratch), d_scanned, d_convolved, d_dt)?;
                device.conv_backward(&self.conv_op(pass), d_convolved, d_xbc)
            })?;

            let projection = InputProjection { norm: mixer.norm, linear: &mixer.in_proj, low: self.in_low };
            projection.backward(device, pass, x, &[dz, d_xbc, d_dt], propagate.then_some(dx))
        })
    }
}

impl CachedMixer for Mamba2WithCache<'_> {
    fn fork(&self, device: &mut Device, from: usize, to: usize) -> Result {
        self.state.fork(device, from, to)
    }

    fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        self.state.push_slot_mapping(device, batch, mappings)
    }

    fn forward(&self, device: &mut Device, pass: &Pass, mappings: &SlotMappings, x: Residual, y: Buf) -> Result {
        let activations = self.mixer.project(device, pass, x)?;
        device.scope(|device| {
            self.state.conv(device, mappings, &activations.conv_op(pass), activations.convolved)?;
            // A scan from a cached state needs no scratch.
            let scratch = device.push([0, 1], DType::F32)?;
            let (runs, states) = self.state.runs_and_states(device, mappings)?;
            device.scan_cached(&activations.scan_op(pass, scratch), runs, states, activations.scanned)
        })?;
        activations.write_output(device, pass, y)
    }
}
