//! The language-model head, fused with the cross-entropy loss.

use std::ops::Range;

use fthost_backend::{Buf, CrossEntropy, DType, Device, Result, chunk_ranges};

use super::linear::{KeptLow, Linear, LinearContext};
use super::norm::{NormSpec, RmsNorm};
use crate::batch::Inputs;
use crate::params::ParamBindings;

#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadSpec {
    /// The norm after the last layer.
    pub norm: NormSpec,
    pub name: &'static str,
    /// Whether the head's matrix is that of the embedding.
    pub is_tied: bool,
}

impl HeadSpec {
    pub fn weight_name(&self) -> String {
        format!("{}.weight", self.name)
    }
}

/// log_probs = log softmax(cap(lm_head(norm(x))) / temperature)[target], and loss = -Σ weights · log_probs.
///
/// Logits exist only for scored tokens, a chunk at a time, so the backward is fused with the forward.
pub(crate) struct Head {
    pub norm: RmsNorm,
    pub name: &'static str,
    pub lm_head: Linear, // [vocab, hidden]
    /// With a soft cap of c, cap(x) = c · tanh(x / c). Without one, cap(x) = x.
    pub soft_cap: Option<f32>,
}

/// Writes the mean of each row of `x` to `means`.
fn write_row_means(device: &mut Device, means: Buf, x: Buf) -> Result {
    device.scope(|device| {
        let ones = device.push([1, x.cols()], DType::F32)?;
        device.write(ones, &vec![1.0_f32; x.cols()])?;
        let factors = device.push(ones.shape(), x.dtype())?;
        device.copy(factors, ones)?;
        device.matmul(means, 1.0 / x.cols() as f32, &[(x.n(), factors.t())], &[])
    })
}

impl Head {
    fn vocab_size(&self) -> usize {
        self.lm_head.outputs()
    }

    /// Pushes the logits of every row of `x`, in f32.
    pub fn logits(&self, device: &mut Device, params: &ParamBindings, x: Buf) -> Result<Buf> {
        let h = self.norm.forward(device, x)?;
        let logits = device.push([x.rows(), self.vocab_size()], DType::F32)?;
        self.lm_head.forward(device, h, LinearContext { params, dropout_seeds: None }, &[logits], KeptLow::NONE)?;
        if let Some(cap) = self.soft_cap {
            device.soft_cap(logits, cap)?;
        }
        Ok(logits)
    }

    /// Writes `inputs.log_probs`. Training passes `dx`, which gets the loss's gradient for `x`.
    pub fn cross_entropy(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        x: Buf,
        dx: Option<Buf>,
        chunk_tokens: usize,
    ) -> Result {
        self.for_each_chunk(device, params, inputs, x, dx, chunk_tokens, |device, logits, rows| {
            if let (Some(means), None) = (inputs.mean_logits, dx) {
                write_row_means(device, means.slice(rows.clone()), logits)?;
            }
            self.score_labels(device, inputs, logits, rows)
        })
    }

    /// Writes these `rows` of `inputs.log_probs`, and replaces their `logits` with the loss's gradient.
    pub fn score_labels(&self, device: &mut Device, inputs: &Inputs, logits: Buf, rows: Range<usize>) -> Result {
        device.cross_entropy(&CrossEntropy {
            logits,
            targets: inputs.targets.slice(rows.clone()),
            weights: inputs.weights.slice(rows.clone()),
            log_probs: inputs.log_probs.slice(rows),
            temperature: inputs.temperature,
            soft_cap: self.soft_cap,
        })
    }

    /// Gives `on_logits` the logits of each chunk of the scored tokens, before the soft cap, with the chunk's range
    /// among those tokens. In training, `on_logits` must replace them with their gradient. What it pushes is freed.
    #[expect(clippy::too_many_arguments, reason = "they are those of `cross_entropy`, and the callback")]
    pub fn for_each_chunk(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        x: Buf,
        dx: Option<Buf>,
        chunk_tokens: usize,
        mut on_logits: impl FnMut(&mut Device, Buf, Range<usize>) -> Result,
    ) -> Result {
        if let Some(dx) = dx {
            device.zero(dx)?;
        }
        let context = LinearContext { params, dropout_seeds: inputs.head_dropout() };
        for rows in chunk_ranges(0..inputs.scored.rows(), chunk_tokens) {
            let tokens = inputs.scored.slice(rows.clone());
            let context = context.slice(rows.clone());
            device.scope(|device| {
                let logits = self.lm_head.push_output(device, rows.len())?;
                let write_logits = |device: &mut Device| -> Result<_> {
                    let scored_x = device.push([tokens.rows(), x.cols()], x.dtype())?;
                    device.gather(scored_x, x, tokens)?;
                    let h = self.norm.forward(device, scored_x)?;
                    let low = self.lm_head.push_low(device, context, tokens.rows())?;
                    self.lm_head.forward(device, h, context, &[logits], low)?;
                    Ok((scored_x, h, low))
                };
                let Some(dx) = dx else {
                    // No backward needs the activations, so `on_logits` may use their memory.
                    device.scope(write_logits)?;
                    return on_logits(device, logits, rows);
                };

                let (scored_x, h, low) = write_logits(device)?;
                device.scope(|device| on_logits(device, logits, rows))?;
                let d_logits = logits;
                let grad = device.push_like(h)?;
                self.lm_head.backward(device, h, context, &[d_logits], low, Some(grad))?;
                self.norm.backward_in_place(device, scored_x, grad)?;
                device.scatter(dx, grad, tokens)
            })?;
        }
        Ok(())
    }
}
