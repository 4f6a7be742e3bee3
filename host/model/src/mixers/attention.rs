//! Causal self-attention, with grouped queries, and optionally RoPE, a sliding window and norms of its parts.

use fthost_backend::{Attention, Buf, DType, Device, QkNormRope, Qkv, Result};

use super::attention_spec::{AttentionSpec, QkNormSpec};
use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};
use super::input_projection::InputProjection;
use super::interface::{CachedMixer, Mixer, MixerActivations, MixerSetup};
use super::kv_cache::LayerCache;
use super::output_gate::OutputGate;
use super::qk_norms::QkNormPair;
use super::value_norm::{ValueNorm, ValueNormSpec};
use crate::blocks::{KeptLow, KvSharing, Linear, Pass, Residual, RmsNorm, Rope};
use crate::loader::Loader;

/// y = output_norm(o(attention(rope(q_norm(q(h))), rope(k_norm(k(h))), v_norm(v(h))))), where h = norm(x).
pub(super) struct SelfAttention {
    norm: RmsNorm,
    qk_norms: Option<QkNormPair>,
    value_norm: Option<RmsNorm>,
    output_norm: Option<RmsNorm>,
    sinks: Option<Buf>, // [1, heads]
    qkv: Linear,        // [(heads + 2 · key_value_heads) · head_dim, hidden]
    o_proj: Linear,     // [hidden, heads · head_dim]
    rope: Option<Rope>,
    spec: AttentionSpec,
    activations: DType,
}

struct AttentionActivations<'a> {
    mixer: &'a SelfAttention,
    /// The step from the projections to `op.heads`, if the layer has norms of q and k, or RoPE.
    norm_rope: Option<QkNormRope>,
    value_norm: Option<ValueNorm>,
    gate: Option<OutputGate>,
    qkv_low: KeptLow,
    output_low: KeptLow,
    /// The output of `o_proj`, if a norm follows it and the forward has gone so far.
    unnormed_output: Option<Buf>, // [tokens, hidden]
    op: Attention<'a>,
}

struct AttentionWithCache<'a> {
    mixer: &'a SelfAttention,
    cache: LayerCache,
}

impl AttentionSpec {
    pub(super) fn load(&self, loader: &mut Loader, setup: MixerSetup) -> fthost_types::Result<SelfAttention> {
        let MixerSetup { layer, hidden_size, norm, rope } = setup;
        let mut qk_norms = None;
        if let Some(QkNormSpec { q, k }) = self.qk_norm {
            let q = q.load_in(loader, layer, self.head_dim)?;
            // A layer that reuses keys has no norm for them, and no head of its own that the norm would touch.
            let k = if self.reuses_kv() { q } else { k.load_in(loader, layer, self.head_dim)? };
            qk_norms = Some(QkNormPair { q, k });
        }
        let value_norm = match self.value_norm {
            Some(norm) if !self.reuses_kv() => Some(RmsNorm::without_weight(loader, self.head_dim, norm.eps)?),
            _ => None,
        };
        let sinks = self.sinks.map(|name| loader.vector(&format!("{layer}.{name}"), self.heads)).transpose()?;
        let mut widths: Vec<_> = self.projected_widths().into_iter().filter(|width| *width > 0).collect();
        if self.output_gate {
            widths[0] *= 2;
        }
        let names = &self.names.qkv[..self.names.qkv.len().min(widths.len())];
        let load_output = |loader: &mut Loader| {
            let name = format!("{layer}.{}", self.names.output);
            Linear::load(loader, name, [hidden_size, self.q_width()], self.output_bias)
        };
        let early_output = self.output_comes_first.then(|| load_output(loader)).transpose()?;
        let qkv = Linear::load_projections(loader, layer, names, hidden_size, &widths, self.qkv_bias)?;
        let o_proj = early_output.map_or_else(|| load_output(loader), Ok)?;
        let output_norm = self.output_norm.map(|norm| norm.load_in(loader, layer, hidden_size)).transpose()?;
        Ok(SelfAttention {
            norm,
            qk_norms,
            value_norm,
            output_norm,
            sinks,
            qkv,
            o_proj,
            rope,
            spec: *self,
            activations: loader.storage.activations,
        })
    }

    /// Returns the buffers among which the projections' output is shared out, or its gradient.
    fn projection_outputs(&self, qkv: Buf, gate: Option<OutputGate>) -> Vec<Buf> {
        let width = self.projected_widths().iter().sum();
        match gate {
            Some(gate) => vec![gate.projected, qkv.columns(self.q_width()..width)],
            None => vec![qkv.columns(0..width)],
        }
    }
}

impl SelfAttention {
    /// Pushes the activations, and computes q, k and v. The caller then runs the attention itself.
    fn project<'a>(&'a self, device: &mut Device, pass: &Pass<'a>, x: Residual) -> Result<AttentionActivations<'a>> {
        let spec = &self.spec;
        let tokens = x.buf.rows();
        let projected = device.push([tokens, spec.projected_widths().iter().sum()], self.activations)?;
        let mut gate = None;
        if spec.output_gate {
            gate = Some(OutputGate::push(device, [tokens, spec.q_width()], spec.head_dim, self.activations)?);
        }
        let qkv_low = self.qkv.push_low(device, pass.linear, tokens)?;
        device.scope(|device| {
            let h = self.norm.bound(pass.linear.params).forward_residual(device, x)?;
            self.qkv.forward(device, h, pass.linear, &spec.projection_outputs(projected, gate), qkv_low)
        })?;

        let [q, k, v] = projected.split_columns(spec.projected_widths());
        let mut heads = Qkv { q, k, v };
        if let Some(gate) = gate {
            gate.copy_queries_to(device, heads.q)?;
        }
        let mut value_norm = None;
        if let Some((norm, ValueNormSpec { reads_keys, .. })) = self.value_norm.zip(spec.value_norm) {
            let norm = ValueNorm::new(norm.bound(pass.linear.params), reads_keys, heads);
            heads.v = norm.forward(device)?;
            value_norm = Some(norm);
        }
        let norm_rope = self.norm_rope(pass, projected);
        if let Some(op) = &norm_rope {
            // The norms' backward needs their input. A rotation alone is done in place.
            let out = if op.norms.is_some() { device.push_like(op.qk)? } else { op.qk };
            device.qk_norm_rope(op, out)?;
            [heads.q, heads.k] = out.split_columns([q.cols(), k.cols()]);
        }
        match spec.kv_sharing {
            KvSharing::None => {}
            KvSharing::Stores(layer) => pass.shared_kv.store(device, layer, heads)?,
            KvSharing::Reuses(layer) => heads = pass.shared_kv.with_queries(layer, heads.q),
        }
        let op = Attention {
            heads,
            out: device.push_like(heads.q)?,
            lse: device.push([tokens, spec.heads], DType::F32)?,
            head_dim: spec.head_dim,
            scale: spec.scale,
            sinks: self.sinks,
            window: spec.window,
            row_lens: pass.row_lens,
            positions: pass.positions,
        };
        Ok(AttentionActivations {
            mixer: self,
            norm_rope,
            value_norm,
            gate,
            qkv_low,
            output_low: KeptLow::NONE,
            unnormed_output: None,
            op,
        })
    }

    fn norm_rope(&self, pass: &Pass, projected: Buf) -> Option<QkNormRope> {
        let op = QkNormRope {
            qk: self.spec.queries_and_keys(projected),
            query_heads: self.spec.heads,
            head_dim: self.spec.head_dim,
            norms: self.qk_norms.map(|norms| norms.bound(pass.linear.params)),
            rotation: self.rope.map(|rope| rope.rotation(&pass.rope_angles)),
            query_scale: self.rope.and_then(|rope| rope.query_scale(&pass.rope_angles)),
        };
        (op.norms.is_some() || op.rotation.is_some()).then_some(op)
    }
}

impl Mixer for SelfAttention {
    fn forward<'a>(
        &'a self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Residual,
        y: Option<Buf>,
    ) -> Result<Box<dyn MixerActivations + 'a>> {
        let mut activations = self.project(device, pass, x)?;
        device.attention(&activations.op)?;
        if let Some(y) = y {
            activations.output_low = self.o_proj.push_low(device, pass.linear, y.rows())?;
            activations.project_output(device, pass, y)?;
        }
        Ok(Box::new(activations))
    }

    fn push_cache(&self, device: &mut Device, size: CacheSize) -> Result<Box<dyn CachedMixer + '_>> {
        let cache = LayerCache::push(device, size, self.spec.kv_sharing, self.spec.kv_width(), self.activations)?;
        Ok(Box::new(AttentionWithCache { mixer: self, cache }))
    }
}

impl AttentionActivations<'_> {
    /// Writes `y` from the attention's output. It pushes the input of the output's norm, if there is that norm.
    fn project_output(&mut self, device: &mut Device, pass: &Pass, y: Buf) -> Result {
        let Some(norm) = self.mixer.output_norm else { return self.gate_and_project(device, pass, y) };
        let unnormed = self.mixer.o_proj.push_output(device, y.rows())?;
        self.unnormed_output = Some(unnormed);
        self.gate_and_project(device, pass, unnormed)?;
        norm.bound(pass.linear.params).forward_into(device, unnormed, y)
    }

    fn gate_and_project(&self, device: &mut Device, pass: &Pass, y: Buf) -> Result {
        device.scope(|device| {
            let gated = match self.gate {
                Some(gate) => gate.forward(device, self.op.out)?,
                None => self.op.out,
            };
            self.mixer.o_proj.forward(device, gated, pass.linear, &[y], self.output_low)
        })
    }

    /// Runs the backward of [`Self::project_output`], and writes the gradient for the attention's output.
    fn output_backward(&self, device: &mut Device, pass: &Pass, dy: Buf, d_out: Buf) -> Result {
        let Some(norm) = self.mixer.output_norm else { return self.gate_and_project_backward(device, pass, dy, d_out) };
        // Only a layer without a feed-forward block is recomputed without its mixer's output.
        let unnormed = self.unnormed_output.expect("a layer with a norm after attention has a feed-forward block");
        device.scope(|device| {
            let d_unnormed = norm.bound(pass.linear.params).backward(device, unnormed, dy)?;
            self.gate_and_project_backward(device, pass, d_unnormed, d_out)
        })
    }

    fn gate_and_project_backward(&self, device: &mut Device, pass: &Pass, dy: Buf, d_out: Buf) -> Result {
        let o_proj = &self.mixer.o_proj;
        let Some(gate) = self.gate else {
            return o_proj.backward(device, self.op.out, pass.linear, &[dy], self.output_low, Some(d_out));
        };
        device.scope(|device| {
            let d_gated = device.push_like(d_out)?;
            let weight_grads = o_proj.input_grad(device, pass.linear, &[dy], Some(d_gated))?;
            gate.backward(device, self.op.out, d_gated, d_out)?;
            let gated = d_gated;
            weight_grads.accumulate(device, gated, self.output_low)
        })
    }
}

impl MixerActivations for AttentionActivations<'_> {
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Buf, dx: Buf, propagate: bool) -> Result {
        let Self { mixer, norm_rope, value_norm, gate, qkv_low, op, .. } = *self;
        device.scope(|device| {
            let d_qkv = device.push([x.rows(), mixer.spec.widths().iter().sum()], mixer.activations)?;
            device.scope(|device| {
                let d_out = device.push_like(op.out)?;
                self.output_backward(device, pass, dx, d_out)?;
                let scratch = device.push_like(op.lse)?;
                device.attention_backward(&op, d_out, mixer.spec.split(d_qkv), scratch)
            })?;
            let d_kv = d_qkv.columns(mixer.spec.q_width()..d_qkv.cols());
            pass.shared_kv.backward(device, mixer.spec.kv_sharing, d_kv)?;
            if let Some(norm_rope) = &norm_rope {
                let d_qk = mixer.spec.queries_and_keys(d_qkv);
                match mixer.qk_norms {
                    Some(norms) => norms.backward(device, pass.linear.params, norm_rope, d_qk)?,
                    None => device.qk_norm_rope_backward(norm_rope, d_qk)?,
                }
            }
            if let Some(value_norm) = value_norm {
                value_norm.backward(device, mixer.spec.split(d_qkv))?;
            }
            if let Some(gate) = gate {
                gate.take_query_grads(device, mixer.spec.split(d_qkv).q)?;
            }

            let projection = InputProjection { norm: mixer.norm, linear: &mixer.qkv, low: qkv_low };
            projection.backward(device, pass, x, &mixer.spec.projection_outputs(d_qkv, gate), propagate.then_some(dx))
        })
    }
}

impl CachedMixer for AttentionWithCache<'_> {
    fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        self.cache.push_slot_mapping(device, batch, mappings)
    }

    fn forward(&self, device: &mut Device, pass: &Pass, mappings: &SlotMappings, x: Residual, y: Buf) -> Result {
        let mut activations = self.mixer.project(device, pass, x)?;
        self.cache.attend(device, mappings, &activations.op)?;
        activations.project_output(device, pass, y)
    }
}
