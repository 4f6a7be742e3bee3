//! The gated DeltaNet mixer: a short causal convolution, then the gated delta rule.

use fthost_backend::{Activation, Buf, Conv, DType, DeltaRule, DeltaScan, DeltaShape, Device, Result};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};
use super::input_projection::InputProjection;
use super::interface::{CachedMixer, Mixer, MixerActivations, MixerSetup};
use super::recurrent_state::RecurrentState;
use crate::blocks::{KeptLow, Linear, Pass, Residual, RmsNorm};
use crate::loader::Loader;

/// The projections of the mixer's input, in the order of their outputs.
const IN_PROJECTIONS: [&str; 4] = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"];

#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedDeltaSpec {
    /// The mixer's name, relative to its layer.
    pub name: &'static str,
    pub shape: DeltaShape,
    /// The number of tokens that the convolution covers.
    pub conv_kernel: usize,
    pub head_norm_eps: f32,
}

/// y = out(silu(z) · head_norm(delta_rule(conv(qkv), b, a))), where qkv, z, b, a = in(norm(x)).
struct GatedDeltaNet {
    norm: RmsNorm,
    in_proj: Linear,  // [channels + value_width + 2 · value_heads, hidden]
    conv_weight: Buf, // [conv_kernel, channels]
    dt_bias: Buf,     // [1, value_heads]
    a_log: Buf,       // [1, value_heads]
    /// The norm of each head's output. All heads share its weight.
    head_norm: RmsNorm,
    out_proj: Linear, // [hidden, value_width]
    spec: GatedDeltaSpec,
    activations: DType,
}

struct DeltaActivations<'a> {
    mixer: &'a GatedDeltaNet,
    qkv: Buf, // [tokens, channels], strided
    /// z, and then the delta rule's b and a.
    z_and_gates: Buf, // [tokens, value_width + 2 · value_heads], strided
    convolved: Buf, // [tokens, channels]
    scanned: Buf, // [tokens, value_width]
    in_low: KeptLow,
}

/// All that the backward needs from a forward.
struct DeltaBackward<'a> {
    activations: DeltaActivations<'a>,
    checkpoints: Buf,
    output_low: KeptLow,
}

struct DeltaWithCache<'a> {
    mixer: &'a GatedDeltaNet,
    state: RecurrentState,
}

impl GatedDeltaSpec {
    pub(super) fn load(&self, loader: &mut Loader, setup: MixerSetup) -> fthost_types::Result<Box<dyn Mixer>> {
        let MixerSetup { layer, hidden_size, norm, .. } = setup;
        let shape = self.shape;
        let mixer = format!("{layer}.{}", self.name);
        let name = |part: &str| format!("{mixer}.{part}");
        let widths = [shape.channels(), shape.value_width(), shape.value_heads, shape.value_heads];
        Ok(Box::new(GatedDeltaNet {
            norm,
            conv_weight: loader.conv_weight(&name("conv1d.weight"), shape.channels(), self.conv_kernel)?,
            dt_bias: loader.vector(&name("dt_bias"), shape.value_heads)?,
            a_log: loader.vector(&name("A_log"), shape.value_heads)?,
            head_norm: RmsNorm::load(loader, &name("norm"), shape.value_dim, self.head_norm_eps)?,
            // transformers has `out_proj` before the other projections, and LoRA's modules follow its order.
            out_proj: Linear::load(loader, name("out_proj"), [hidden_size, shape.value_width()], false)?,
            in_proj: Linear::load_projections(loader, &mixer, &IN_PROJECTIONS, hidden_size, &widths, false)?,
            spec: *self,
            activations: loader.storage.activations,
        }))
    }
}

impl GatedDeltaNet {
    /// Pushes the activations, and computes qkv, z, b and a. The caller then runs the convolution and the scan.
    fn project(&self, device: &mut Device, pass: &Pass, x: Residual) -> Result<DeltaActivations<'_>> {
        let shape = self.spec.shape;
        let tokens = x.buf.rows();
        let projected = self.in_proj.push_output(device, tokens)?;
        let in_low = self.in_proj.push_low(device, pass.linear, tokens)?;
        device.scope(|device| {
            let h = self.norm.bound(pass.linear.params).forward_residual(device, x)?;
            self.in_proj.forward(device, h, pass.linear, &[projected], in_low)
        })?;
        let [qkv, z_and_gates] = projected.split_columns([shape.channels(), projected.cols() - shape.channels()]);
        let convolved = device.push(qkv.shape(), self.activations)?;
        let scanned = device.push([tokens, shape.value_width()], self.activations)?;
        Ok(DeltaActivations { mixer: self, qkv, z_and_gates, convolved, scanned, in_low })
    }
}

impl DeltaActivations<'_> {
    fn z(&self) -> Buf {
        self.z_and_gates.columns(0..self.scanned.cols())
    }

    fn gates(&self) -> Buf {
        self.z_and_gates.columns(self.scanned.cols()..self.z_and_gates.cols())
    }

    fn conv_op(&self, pass: &Pass) -> Conv {
        Conv { x: self.qkv, weight: self.mixer.conv_weight, bias: None, silu: true, positions: pass.positions }
    }

    fn rule(&self) -> DeltaRule {
        let GatedDeltaNet { spec, dt_bias, a_log, .. } = *self.mixer;
        DeltaRule { shape: spec.shape, qkv: self.convolved, gates: self.gates(), dt_bias, a_log }
    }

    /// Pushes the scratch of a scan, and describes that scan.
    fn push_scan(&self, device: &mut Device, pass: &Pass, checkpoints: Buf) -> Result<DeltaScan> {
        let scratch = device.push(self.mixer.spec.shape.scratch(self.qkv.rows()), DType::F32)?;
        Ok(DeltaScan { rule: self.rule(), positions: pass.positions, checkpoints, scratch })
    }

    /// Writes `y` from the result of the scan.
    fn write_output(&self, device: &mut Device, pass: &Pass, y: Buf, keep: KeptLow) -> Result {
        device.scope(|device| {
            let normed = self.mixer.head_norm.bound(pass.linear.params).forward(device, self.scanned)?;
            let gated = device.push_like(normed)?;
            device.glu(gated, self.z(), normed, Activation::Silu)?;
            self.mixer.out_proj.forward(device, gated, pass.linear, &[y], keep)
        })
    }

    /// Pushes the gradient for the result of the scan, and replaces z with its gradient.
    fn output_backward(&self, device: &mut Device, pass: &Pass, dy: Buf, kept: KeptLow) -> Result<Buf> {
        let normed = self.mixer.head_norm.bound(pass.linear.params).forward(device, self.scanned)?;
        device.scope(|device| {
            let d_gated = device.push_like(normed)?;
            let weight_grads = self.mixer.out_proj.input_grad(device, pass.linear, &[dy], Some(d_gated))?;
            // This replaces z and normed with their gradients, and d_gated with the input of `out_proj`.
            device.glu_backward(self.z(), normed, d_gated, Activation::Silu)?;
            let gated = d_gated;
            weight_grads.accumulate(device, gated, kept)
        })?;
        let grad = normed;
        self.mixer.head_norm.bound(pass.linear.params).backward_in_place(device, self.scanned, grad)?;
        Ok(grad)
    }
}

impl Mixer for GatedDeltaNet {
    fn forward<'a>(
        &'a self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Residual,
        y: Option<Buf>,
    ) -> Result<Box<dyn MixerActivations + 'a>> {
        let activations = self.project(device, pass, x)?;
        let checkpoints = device.push(self.spec.shape.checkpoints(x.buf.rows()), DType::F32)?;
        device.conv(&activations.conv_op(pass), activations.convolved)?;
        device.scope(|device| {
            let scan = activations.push_scan(device, pass, checkpoints)?;
            device.delta_scan(&scan, activations.scanned)
        })?;
        let mut output_low = KeptLow::NONE;
        if let Some(y) = y {
            output_low = self.out_proj.push_low(device, pass.linear, y.rows())?;
            activations.write_output(device, pass, y, output_low)?;
        }
        Ok(Box::new(DeltaBackward { activations, checkpoints, output_low }))
    }

    fn push_cache(&self, device: &mut Device, size: CacheSize) -> Result<Box<dyn CachedMixer + '_>> {
        let GatedDeltaSpec { shape, conv_kernel, .. } = self.spec;
        let state =
            RecurrentState::push(device, size, shape.channels(), conv_kernel, shape.state_len(), self.activations)?;
        Ok(Box::new(DeltaWithCache { mixer: self, state }))
    }
}

impl MixerActivations for DeltaBackward<'_> {
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Buf, dx: Buf, propagate: bool) -> Result {
        let Self { activations, checkpoints, output_low } = *self;
        let mixer = activations.mixer;
        // Nothing reads the convolution's output after the scan's backward, so its buffer takes the gradient for qkv.
        let d_qkv = activations.convolved;
        device.scope(|device| {
            let d_scanned = activations.output_backward(device, pass, dx, output_low)?;
            let d_convolved = device.push_like(activations.convolved)?;
            let d_gates = device.push_like(activations.gates())?;
            let scan = activations.push_scan(device, pass, checkpoints)?;
            device.delta_scan_backward(&scan, d_scanned, d_convolved, d_gates)?;
            device.copy(activations.gates(), d_gates)?;
            device.conv_backward(&activations.conv_op(pass), d_convolved, d_qkv)
        })?;
        let d_z_and_gates = activations.z_and_gates;

        let projection = InputProjection { norm: mixer.norm, linear: &mixer.in_proj, low: activations.in_low };
        projection.backward(device, pass, x, &[d_qkv, d_z_and_gates], propagate.then_some(dx))
    }
}

impl CachedMixer for DeltaWithCache<'_> {
    fn fork(&self, device: &mut Device, from: usize, to: usize) -> Result {
        self.state.fork(device, from, to)
    }

    fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        self.state.push_slot_mapping(device, batch, mappings)
    }

    fn forward(&self, device: &mut Device, pass: &Pass, mappings: &SlotMappings, x: Residual, y: Buf) -> Result {
        let activations = self.mixer.project(device, pass, x)?;
        device.scope(|device| self.state.conv(device, mappings, &activations.conv_op(pass), activations.convolved))?;
        let (runs, states) = self.state.runs_and_states(device, mappings)?;
        device.delta_scan_cached(&activations.rule(), runs, states, activations.scanned)?;
        activations.write_output(device, pass, y, KeptLow::NONE)
    }
}
