//! Causal self-attention, with grouped queries, and optionally RoPE, a sliding window and norms of q and k.

use fthost_backend::{Attention, Buf, DType, Device, QkNormRope, QkNorms, Qkv, Result, usual_attention_scale};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};
use super::interface::{CachedMixer, Mixer, MixerActivations, MixerSetup};
use super::kv_cache::KvCache;
use super::output_gate::OutputGate;
use crate::blocks::{KeptLow, Linear, NormSpec, Pass, Residual, RmsNorm, Rope};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionSpec {
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_dim: usize,
    /// With a sliding window, a token sees at most this many tokens, itself included.
    pub window: Option<usize>,
    /// The factor of the scores.
    pub scale: f32,
    /// The name of a tensor with a sink for each head, relative to the layer.
    pub sinks: Option<&'static str>,
    /// Whether `q_proj` also gives an [`OutputGate`]. The projections of q, k and v must then have a name each.
    pub output_gate: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub qk_norm: Option<QkNormSpec>,
    pub names: AttentionNames,
}

/// The norms over each head of q and of k, which come before RoPE.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QkNormSpec {
    pub q: NormSpec,
    pub k: NormSpec,
}

/// The names of the projections, relative to their layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionNames {
    /// The names of the q, k and v projections, or the one name of their fused matrix.
    pub qkv: &'static [&'static str],
    pub output: &'static str,
}

/// y = o(attention(rope(q_norm(q(h))), rope(k_norm(k(h))), v(h))), where h = norm(x).
pub(super) struct SelfAttention {
    norm: RmsNorm,
    qk_norms: Option<QkNorms>,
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
    gate: Option<OutputGate>,
    qkv_low: KeptLow,
    output_low: KeptLow,
    op: Attention<'a>,
}

struct AttentionWithCache<'a> {
    mixer: &'a SelfAttention,
    cache: KvCache,
}

impl AttentionSpec {
    /// Describes attention with the usual scale, and with no window, sinks, gate, biases or norms.
    pub fn plain(heads: usize, key_value_heads: usize, head_dim: usize, names: AttentionNames) -> Self {
        Self {
            heads,
            key_value_heads,
            head_dim,
            window: None,
            scale: usual_attention_scale(head_dim),
            sinks: None,
            output_gate: false,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            names,
        }
    }

    pub(super) fn load(&self, loader: &mut Loader, setup: MixerSetup) -> fthost_types::Result<SelfAttention> {
        let MixerSetup { layer, hidden_size, norm, rope } = setup;
        let mut qk_norms = None;
        if let Some(QkNormSpec { q, k }) = self.qk_norm {
            let q = q.load_in(loader, layer, self.head_dim)?;
            let k = k.load_in(loader, layer, self.head_dim)?;
            qk_norms = Some(QkNorms { q: q.of_head(), k: k.of_head() });
        }
        let sinks = self.sinks.map(|name| loader.vector(&format!("{layer}.{name}"), self.heads)).transpose()?;
        let mut widths = self.widths();
        if self.output_gate {
            widths[0] *= 2;
        }
        let qkv = Linear::load_projections(loader, layer, self.names.qkv, hidden_size, &widths, self.qkv_bias)?;
        let output_name = format!("{layer}.{}", self.names.output);
        let o_proj = Linear::load(loader, output_name, [hidden_size, self.q_width()], self.output_bias)?;
        Ok(SelfAttention {
            norm,
            qk_norms,
            sinks,
            qkv,
            o_proj,
            rope,
            spec: *self,
            activations: loader.storage.activations,
        })
    }

    fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    fn kv_width(&self) -> usize {
        self.key_value_heads * self.head_dim
    }

    fn widths(&self) -> [usize; 3] {
        [self.q_width(), self.kv_width(), self.kv_width()]
    }

    /// Splits a matrix in which q, k and v lie side by side.
    fn split(&self, qkv: Buf) -> Qkv {
        let [q, k, v] = qkv.split_columns(self.widths());
        Qkv { q, k, v }
    }

    /// Returns the columns of q and k in such a matrix.
    fn queries_and_keys(&self, qkv: Buf) -> Buf {
        qkv.columns(0..self.q_width() + self.kv_width())
    }

    /// Returns the buffers among which the projections' output is shared out, or its gradient.
    fn projection_outputs(&self, qkv: Buf, gate: Option<OutputGate>) -> Vec<Buf> {
        match gate {
            Some(gate) => vec![gate.projected, qkv.columns(self.q_width()..qkv.cols())],
            None => vec![qkv],
        }
    }
}

impl SelfAttention {
    /// Pushes a matrix in which q, k and v lie side by side.
    fn push_qkv(&self, device: &mut Device, tokens: usize) -> Result<Buf> {
        device.push([tokens, self.spec.widths().iter().sum()], self.activations)
    }

    /// Pushes the activations, and computes q, k and v. The caller then runs the attention itself.
    fn project<'a>(&'a self, device: &mut Device, pass: &Pass<'a>, x: Residual) -> Result<AttentionActivations<'a>> {
        let spec = &self.spec;
        let tokens = x.buf.rows();
        let projected = self.push_qkv(device, tokens)?;
        let mut gate = None;
        if spec.output_gate {
            gate = Some(OutputGate::push(device, [tokens, spec.q_width()], spec.head_dim, self.activations)?);
        }
        let qkv_low = self.qkv.push_low(device, pass.linear, tokens)?;
        device.scope(|device| {
            let h = self.norm.forward_residual(device, x)?;
            self.qkv.forward(device, h, pass.linear, &spec.projection_outputs(projected, gate), qkv_low)
        })?;

        let mut heads = spec.split(projected);
        if let Some(gate) = gate {
            gate.copy_queries_to(device, heads.q)?;
        }
        let norm_rope = self.norm_rope(pass, projected);
        if let Some(op) = &norm_rope {
            // The norms' backward needs their input. A rotation alone is done in place.
            let out = if op.norms.is_some() { device.push_like(op.qk)? } else { op.qk };
            device.qk_norm_rope(op, out)?;
            [heads.q, heads.k] = out.split_columns([spec.q_width(), spec.kv_width()]);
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
        Ok(AttentionActivations { mixer: self, norm_rope, gate, qkv_low, output_low: KeptLow::NONE, op })
    }

    fn norm_rope(&self, pass: &Pass, projected: Buf) -> Option<QkNormRope> {
        let op = QkNormRope {
            qk: self.spec.queries_and_keys(projected),
            query_heads: self.spec.heads,
            head_dim: self.spec.head_dim,
            norms: self.qk_norms,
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
        let cache = KvCache::push(device, size, self.spec.kv_width(), self.activations)?;
        Ok(Box::new(AttentionWithCache { mixer: self, cache }))
    }
}

impl AttentionActivations<'_> {
    /// Writes `y` from the attention's output.
    fn project_output(&self, device: &mut Device, pass: &Pass, y: Buf) -> Result {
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
        let Self { mixer, norm_rope, gate, qkv_low, op, .. } = *self;
        device.scope(|device| {
            let d_qkv = mixer.push_qkv(device, x.rows())?;
            device.scope(|device| {
                let d_out = device.push_like(op.out)?;
                self.output_backward(device, pass, dx, d_out)?;
                let scratch = device.push_like(op.lse)?;
                device.attention_backward(&op, d_out, mixer.spec.split(d_qkv), scratch)
            })?;
            if let Some(norm_rope) = &norm_rope {
                device.qk_norm_rope_backward(norm_rope, mixer.spec.queries_and_keys(d_qkv))?;
            }
            if let Some(gate) = gate {
                gate.take_query_grads(device, mixer.spec.split(d_qkv).q)?;
            }

            let h = mixer.norm.forward(device, x)?;
            let dh = if propagate { Some(device.push_like(h)?) } else { None };
            mixer.qkv.backward(device, h, pass.linear, &mixer.spec.projection_outputs(d_qkv, gate), qkv_low, dh)?;
            if let Some(dh) = dh {
                mixer.norm.backward_adding(device, x, dh, dx)?;
            }
            Ok(())
        })
    }
}

impl CachedMixer for AttentionWithCache<'_> {
    fn push_slot_mapping(&self, device: &mut Device, batch: &CacheBatch, mappings: &mut SlotMappings) -> Result {
        KvCache::push_slot_mapping(device, batch, mappings)
    }

    fn forward(&self, device: &mut Device, pass: &Pass, mappings: &SlotMappings, x: Residual, y: Buf) -> Result {
        let activations = self.mixer.project(device, pass, x)?;
        self.cache.append_and_attend(device, mappings, &activations.op)?;
        activations.project_output(device, pass, y)
    }
}
