//! The arguments of a short causal depthwise convolution.

use crate::{Buf, DType};

/// `out[t] = activation(bias + Σ weight[k] · x[t - (taps - 1 - k)])`, for each channel, over the tokens of one row.
#[derive(Clone, Copy, Debug)]
pub struct Conv {
    pub x: Buf,            // [tokens, channels], which may be strided
    pub weight: Buf,       // [taps, channels]
    pub bias: Option<Buf>, // [1, channels]
    /// Whether the activation is SiLU. Otherwise there is none.
    pub silu: bool,
    pub positions: Buf, // [tokens, 1], u32: each token's place in its row
}

impl Conv {
    pub(crate) fn is_valid(&self, out: Buf) -> bool {
        out.shape() == self.x.shape()
            && self.weight.cols == out.cols
            && self.bias.is_none_or(|bias| bias.shape() == [1, out.cols])
            && self.positions.is([out.rows, 1], DType::U32)
            && self.positions.is_contiguous()
    }

    pub(crate) fn inputs(&self) -> Vec<Buf> {
        let mut inputs = vec![self.x, self.weight, self.positions];
        inputs.extend(self.bias);
        inputs
    }
}
