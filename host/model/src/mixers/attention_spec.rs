//! The settings of one layer's attention, and the widths that follow from them.

use fthost_backend::{Buf, Qkv, usual_attention_scale};

use super::value_norm::ValueNormSpec;
use crate::blocks::{KvSharing, NormSpec};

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
    /// Whether `q_proj` also gives a gate for the output. The projections of q, k and v must then have a name each.
    pub output_gate: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub qk_norm: Option<QkNormSpec>,
    pub value_norm: Option<ValueNormSpec>,
    /// The norm of the output of `o_proj`, which comes before the sum with the residual stream.
    pub output_norm: Option<NormSpec>,
    pub kv_sharing: KvSharing,
    pub names: AttentionNames,
    /// Whether transformers has the output's projection before the others. LoRA's first values follow that order.
    pub output_comes_first: bool,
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
    /// The names of the q, k and v projections, or the one name of their fused matrix. A layer that lacks the
    /// last of the three, or the last two, leaves those names unused.
    pub qkv: &'static [&'static str],
    pub output: &'static str,
}

impl AttentionSpec {
    /// Describes attention with the usual scale, and with no window, sinks, gate, biases, norms or sharing.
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
            value_norm: None,
            output_norm: None,
            kv_sharing: KvSharing::None,
            names,
            output_comes_first: false,
        }
    }

    pub(super) fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.key_value_heads * self.head_dim
    }

    /// The widths of q, k and v.
    pub(super) fn widths(&self) -> [usize; 3] {
        [self.q_width(), self.kv_width(), self.kv_width()]
    }

    /// Whether the layer takes its keys and values from an earlier layer.
    pub fn reuses_kv(&self) -> bool {
        matches!(self.kv_sharing, KvSharing::Reuses(_))
    }

    /// The widths of q, k and v as the layer's own projections give them. What it does not project has no width.
    pub(super) fn projected_widths(&self) -> [usize; 3] {
        if self.reuses_kv() {
            [self.q_width(), 0, 0]
        } else if self.value_norm.is_some_and(|norm| norm.reads_keys) {
            [self.q_width(), self.kv_width(), 0]
        } else {
            self.widths()
        }
    }

    /// Splits a matrix in which q, k and v lie side by side.
    pub(super) fn split(&self, qkv: Buf) -> Qkv {
        let [q, k, v] = qkv.split_columns(self.widths());
        Qkv { q, k, v }
    }

    /// Returns the columns of q in such a matrix, and those of k if the layer projects it.
    pub(super) fn queries_and_keys(&self, qkv: Buf) -> Buf {
        let [q_width, k_width, _] = self.projected_widths();
        qkv.columns(0..q_width + k_width)
    }
}
