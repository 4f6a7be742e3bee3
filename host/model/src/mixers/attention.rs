//! Causal self-attention, with grouped queries, and optionally RoPE, a sliding window and norms of q and k.

use fthost_backend::{Attention, Buf, DType, Device, Qkv, Result};

use super::cache_batch::{CacheBatch, CacheSize, SlotMappings};
use super::interface::{CachedMixer, Mixer, MixerActivations, MixerSetup};
use super::kv_cache::KvCache;
use crate::blocks::{InputGrad, Linear, NormSpec, Pass, Projections, RmsNorm, Rope};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionSpec {
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_dim: usize,
    /// With a sliding window, a token sees at most this many tokens, itself included.
    pub window: Option<usize>,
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

/// y = x + o(attention(rope(q_norm(q(h))), rope(k_norm(k(h))), v(h))), where h = norm(x).
pub(super) struct SelfAttention {
    norm: RmsNorm,
    qk_norm: Option<QkNorm>,
    qkv: Projections<3>, // [heads · head_dim, hidden], then twice [key_value_heads · head_dim, hidden]
    o_proj: Linear,      // [hidden, heads · head_dim]
    rope: Option<Rope>,
    spec: AttentionSpec,
}

struct QkNorm {
    q: RmsNorm,
    k: RmsNorm,
}

struct AttentionActivations<'a> {
    mixer: &'a SelfAttention,
    /// The projections before the norms of q and k. Without those norms, they are the buffers of `op.heads`.
    projected: Qkv,
    op: Attention<'a>,
}

struct AttentionWithCache<'a> {
    mixer: &'a SelfAttention,
    cache: KvCache,
}

impl AttentionSpec {
    pub(super) fn load(&self, loader: &mut Loader, setup: MixerSetup) -> fthost_types::Result<SelfAttention> {
        let MixerSetup { layer, hidden_size, norm, rope } = setup;
        let mut qk_norm = None;
        if let Some(QkNormSpec { q, k }) = self.qk_norm {
            let q = q.load_in(loader, layer, self.head_dim)?;
            let k = k.load_in(loader, layer, self.head_dim)?;
            qk_norm = Some(QkNorm { q, k });
        }
        let q_width = self.heads * self.head_dim;
        let widths = [q_width, self.kv_width(), self.kv_width()];
        let qkv = Projections::load(loader, layer, self.names.qkv, hidden_size, widths, self.qkv_bias)?;
        let output_name = format!("{layer}.{}", self.names.output);
        let o_proj = Linear::load(loader, output_name, [hidden_size, q_width], self.output_bias)?;
        Ok(SelfAttention { norm, qk_norm, qkv, o_proj, rope, spec: *self })
    }

    fn kv_width(&self) -> usize {
        self.key_value_heads * self.head_dim
    }
}

impl SelfAttention {
    fn push_qkv(&self, device: &mut Device, tokens: usize) -> Result<Qkv> {
        let [q, k, v] = self.qkv.push_outputs(device, tokens)?;
        Ok(Qkv { q, k, v })
    }

    /// Pushes the activations, and computes q, k and v. The caller then runs the attention itself.
    fn project<'a>(&'a self, device: &mut Device, pass: &Pass<'a>, x: Buf) -> Result<AttentionActivations<'a>> {
        let projected = self.push_qkv(device, x.rows())?;
        device.scope(|device| {
            let h = self.norm.forward(device, x)?;
            self.qkv.forward(device, h, pass.linear, [projected.q, projected.k, projected.v])
        })?;
        let mut heads = projected;
        if let Some(qk_norm) = &self.qk_norm {
            heads.q = qk_norm.q.forward(device, projected.q)?;
            heads.k = qk_norm.k.forward(device, projected.k)?;
        }
        if let Some(rope) = self.rope {
            rope.forward(device, &pass.rope_angles, heads.q)?;
            rope.forward(device, &pass.rope_angles, heads.k)?;
        }
        let op = Attention {
            heads,
            out: device.push_like(heads.q)?,
            lse: device.push([x.rows(), self.spec.heads], DType::F32)?,
            head_dim: self.spec.head_dim,
            window: self.spec.window,
            row_lens: pass.row_lens,
            positions: pass.positions,
        };
        Ok(AttentionActivations { mixer: self, projected, op })
    }
}

impl Mixer for SelfAttention {
    fn forward<'a>(
        &'a self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Buf,
        y: Option<Buf>,
    ) -> Result<Box<dyn MixerActivations + 'a>> {
        let activations = self.project(device, pass, x)?;
        device.attention(&activations.op)?;
        if let Some(y) = y {
            self.o_proj.forward(device, activations.op.out, pass.linear, &[y], Some(x))?;
        }
        Ok(Box::new(activations))
    }

    fn push_cache(&self, device: &mut Device, size: CacheSize) -> Result<Box<dyn CachedMixer + '_>> {
        let cache = KvCache::push(device, size, self.spec.kv_width(), self.qkv.output_dtype)?;
        Ok(Box::new(AttentionWithCache { mixer: self, cache }))
    }
}

impl MixerActivations for AttentionActivations<'_> {
    fn backward(self: Box<Self>, device: &mut Device, pass: &Pass, x: Buf, dx: Buf, propagate: bool) -> Result {
        let Self { mixer, projected, op } = *self;
        device.scope(|device| {
            let grads = mixer.push_qkv(device, x.rows())?;
            device.scope(|device| {
                let d_out = device.push_like(op.out)?;
                let scratch = device.push_like(op.lse)?;
                mixer.o_proj.backward(device, op.out, pass.linear, &[dx], InputGrad::WriteTo(d_out))?;
                device.attention_backward(&op, d_out, grads, scratch)
            })?;
            if let Some(rope) = mixer.rope {
                rope.backward(device, &pass.rope_angles, grads.q)?;
                rope.backward(device, &pass.rope_angles, grads.k)?;
            }
            if let Some(qk_norm) = &mixer.qk_norm {
                qk_norm.q.backward_in_place(device, projected.q, grads.q)?;
                qk_norm.k.backward_in_place(device, projected.k, grads.k)?;
            }

            let h = mixer.norm.forward(device, x)?;
            let dh = if propagate { Some(device.push_like(h)?) } else { None };
            mixer.qkv.backward(device, h, pass.linear, [grads.q, grads.k, grads.v], dh)?;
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

    fn forward(&self, device: &mut Device, pass: &Pass, mappings: &SlotMappings, x: Buf, y: Buf) -> Result {
        let op = self.mixer.project(device, pass, x)?.op;
        self.cache.append_and_attend(device, mappings, &op)?;
        self.mixer.o_proj.forward(device, op.out, pass.linear, &[y], Some(x))
    }
}
