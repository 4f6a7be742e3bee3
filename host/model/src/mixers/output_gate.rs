//! The gate of Qwen3.5's attention, which multiplies the attention's output by sigmoid(gate).
//!
//! The gate comes from `q_proj`, which is twice as wide: each head has its query and then its gate.

use fthost_backend::{Activation, Buf, DType, Device, Result};

#[derive(Clone, Copy)]
pub(super) struct OutputGate {
    /// The output of `q_proj`. The backward replaces it with its gradient.
    pub projected: Buf, // [tokens, heads · 2 · head_dim]
    head_dim: usize,
}

impl OutputGate {
    /// Pushes the output of `q_proj`, for queries of `[tokens, q_width]`.
    pub fn push(device: &mut Device, [tokens, q_width]: [usize; 2], head_dim: usize, dtype: DType) -> Result<Self> {
        Ok(Self { projected: device.push([tokens, 2 * q_width], dtype)?, head_dim })
    }

    /// Returns the queries and the gates, with a row for each head of each token.
    fn queries_and_gates(self) -> [Buf; 2] {
        self.projected.with_cols(2 * self.head_dim).split_columns([self.head_dim; 2])
    }

    /// Copies the queries to `q`. That is strided, so it cannot be viewed by head, and they go through another buffer.
    pub fn copy_queries_to(self, device: &mut Device, q: Buf) -> Result {
        let [queries, _] = self.queries_and_gates();
        device.scope(|device| {
            let contiguous = device.push_like(q)?;
            device.copy(contiguous.with_cols(self.head_dim), queries)?;
            device.copy(q, contiguous)
        })
    }

    /// Replaces the queries with their gradient `dq`, which may be strided.
    pub fn take_query_grads(self, device: &mut Device, dq: Buf) -> Result {
        let [queries, _] = self.queries_and_gates();
        device.scope(|device| {
            let contiguous = device.push_like(dq)?;
            device.copy(contiguous, dq)?;
            device.copy(queries, contiguous.with_cols(self.head_dim))
        })
    }

    /// Pushes sigmoid(gate) · out.
    pub fn forward(self, device: &mut Device, out: Buf) -> Result<Buf> {
        let [_, gates] = self.queries_and_gates();
        let gated = device.push_like(out)?;
        device.glu(gated.with_cols(self.head_dim), gates, out.with_cols(self.head_dim), Activation::Sigmoid)?;
        Ok(gated)
    }

    /// Writes `d_out`, replaces the gates with their gradient, and replaces `d_gated` with the forward's result.
    pub fn backward(self, device: &mut Device, out: Buf, d_gated: Buf, d_out: Buf) -> Result {
        let [_, gates] = self.queries_and_gates();
        // The attention's own backward still needs `out`, so a copy of it turns into the gradient.
        device.copy(d_out, out)?;
        device.glu_backward(
            gates,
            d_out.with_cols(self.head_dim),
            d_gated.with_cols(self.head_dim),
            Activation::Sigmoid,
        )
    }
}
