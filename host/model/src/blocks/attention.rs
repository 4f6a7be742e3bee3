use fthost_backend::{Attention, Buf, CachedAttention, DType, Device, Qkv, Result, RopeStyle};

use super::{Grad, Linear, Pass, Projections, RmsNorm};
use crate::families::{TransformerConfig, Trunk};
use crate::loader::Loader;

/// y = x + o(attention(rope(q_norm(q(h))), rope(k_norm(k(h))), v(h))), where h = norm(x).
pub(crate) struct SelfAttention {
    input_layernorm: RmsNorm,
    qkv: Projections<3>, // [heads · head_dim, hidden], then twice [key_value_heads · head_dim, hidden]
    o_proj: Linear,      // [hidden, heads · head_dim]
    /// `q_norm` and `k_norm`, over each head.
    qk_norms: Option<[RmsNorm; 2]>,
    head_dim: usize,
    rope_style: RopeStyle,
    window: Option<usize>,
}

/// What the backward needs from the forward.
#[derive(Clone, Copy)]
pub(crate) struct AttentionActivations<'a> {
    op: Attention<'a>,
    /// q and k before their norms, if they have norms.
    projected: [Buf; 2],
}

impl SelfAttention {
    pub fn load(
        loader: &mut Loader,
        layer: &str,
        trunk: &Trunk,
        config: &TransformerConfig,
        window: Option<usize>,
    ) -> fthost_types::Result<Self> {
        let hidden = trunk.hidden_size;
        let head_dim = config.head_dim;
        let queries = config.heads * head_dim;
        let keys = config.key_value_heads * head_dim;
        let mut norm = |name, width| RmsNorm::load(loader, &format!("{layer}.{name}"), width, trunk.norm_eps);
        let input_layernorm = norm("input_layernorm", hidden)?;
        let qk_norms = match config.qk_norm {
            true => Some([norm("self_attn.q_norm", head_dim)?, norm("self_attn.k_norm", head_dim)?]),
            false => None,
        };
        Ok(Self {
            input_layernorm,
            qkv: Projections::load(loader, layer, config.names.qkv, ([queries, keys, keys], hidden), config.qkv_bias)?,
            o_proj: Linear::load(
                loader,
                format!("{layer}.{}", config.names.output),
                [hidden, queries],
                config.output_bias,
            )?,
            rope_style: config.rope_style,
            qk_norms,
            head_dim,
            window,
        })
    }

    /// Keys and values, for so many tokens.
    pub fn push_cache(&self, device: &mut Device, tokens: usize) -> Result<[Buf; 2]> {
        Ok([self.qkv.push_output(device, 1, tokens)?, self.qkv.push_output(device, 2, tokens)?])
    }

    fn push_heads(&self, device: &mut Device, x: Buf) -> Result<Qkv> {
        self.qkv.push_outputs(device, x.rows()).map(|[q, k, v]| Qkv { q, k, v })
    }

    /// Writes `y`, and pushes the state.
    pub fn forward<'a>(
        &self,
        device: &mut Device,
        pass: &Pass<'a>,
        x: Buf,
        y: Buf,
    ) -> Result<AttentionActivations<'a>> {
        let mut heads = self.push_heads(device, x)?;
        device.scope(|device| {
            let h = self.input_layernorm.forward(device, x)?;
            self.qkv.forward(device, h, pass.linear, [heads.q, heads.k, heads.v])
        })?;
        let projected = [heads.q, heads.k];
        if let Some([q_norm, k_norm]) = &self.qk_norms {
            heads.q = q_norm.forward(device, heads.q)?;
            heads.k = k_norm.forward(device, heads.k)?;
        }
        device.rope(heads.q, pass.angles, self.rope_style, false)?;
        device.rope(heads.k, pass.angles, self.rope_style, false)?;

        let op = Attention {
            heads,
            out: device.push_like(heads.q)?,
            lse: device.push([x.rows(), heads.q.cols() / self.head_dim], DType::F32)?,
            head_dim: self.head_dim,
            window: self.window,
            row_lens: pass.row_lens,
            positions: pass.positions,
        };
        if let Some(([keys, values], slot_mapping)) = pass.cache {
            device.scatter(keys, heads.k, slot_mapping.slots)?;
            device.scatter(values, heads.v, slot_mapping.slots)?;
        }
        match pass.cache.and_then(|(stores, slot_mapping)| Some((stores, slot_mapping.spans?))) {
            Some(([keys, values], spans)) => {
                let cached =
                    CachedAttention { q: heads.q, keys, values, spans, head_dim: self.head_dim, window: self.window };
                device.attend_cached(&cached, op.out)?;
            }
            None => device.attention(&op)?,
        }
        self.o_proj.forward(device, op.out, pass.linear, &[y], Some(x))?;
        Ok(AttentionActivations { op, projected })
    }

    /// Leaves `dx` as it is unless `propagate`: nothing below the first layer is trained.
    pub fn backward(
        &self,
        device: &mut Device,
        pass: &Pass,
        x: Buf,
        dx: Buf,
        state: AttentionActivations,
        propagate: bool,
    ) -> Result {
        let AttentionActivations { op, projected: [q, k] } = state;
        device.scope(|device| {
            let grads = self.push_heads(device, x)?;
            device.scope(|device| {
                let d_out = device.push_like(op.out)?;
                let scratch = device.push_like(op.lse)?;
                self.o_proj.backward(device, op.out, pass.linear, &[dx], Grad::WriteTo(d_out))?;
                device.attention_backward(&op, d_out, grads, scratch)
            })?;
            device.rope(grads.q, pass.angles, self.rope_style, true)?;
            device.rope(grads.k, pass.angles, self.rope_style, true)?;
            if let Some([q_norm, k_norm]) = &self.qk_norms {
                q_norm.backward_in_place(device, q, grads.q)?;
                k_norm.backward_in_place(device, k, grads.k)?;
            }

            let h = self.input_layernorm.forward(device, x)?;
            let dh = propagate.then(|| device.push_like(h)).transpose()?;
            self.qkv.backward(device, h, pass.linear, [grads.q, grads.k, grads.v], dh)?;
            dh.map_or(Ok(()), |dh| self.input_layernorm.backward_adding(device, x, dh, dx))
        })
    }
}
