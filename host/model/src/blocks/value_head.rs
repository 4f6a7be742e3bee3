//! The value head of a reward model, which stands in the place of the language-model head.

use fthost_backend::{Buf, DType, Device, Dropout, Result, chunk_ranges};

use super::norm::BoundNorm;
use crate::batch::Inputs;
use crate::params::Weight;

/// The file that holds a value head, beside an adapter or a model's weights. The name is LLaMA-Factory's.
pub const VALUE_HEAD_WEIGHTS: &str = "value_head.safetensors";

/// LoRA's modules count their salts up from zero, so none of them shares the value head's dropout mask.
const DROPOUT_SALT: u32 = u32::MAX;

/// reward = dropout(norm(x))·weightᵀ + bias, in f32, and loss = -Σ weights · reward.
///
/// A reward model is trained on the differences of rewards, in which the bias cancels. So the bias gets no gradient.
#[derive(Clone, Copy)]
pub struct ValueHead {
    pub weight: Weight, // [1, hidden]
    pub bias: Buf,      // [1, 1]
    /// The probability that dropout zeroes a value of the normed hidden state.
    pub dropout: f32,
}

impl ValueHead {
    /// Writes the rewards to `inputs.log_probs`. Training passes `dx`, which gets the loss's gradient for `x`.
    pub(crate) fn rewards(
        &self,
        device: &mut Device,
        norm: &BoundNorm,
        inputs: &Inputs,
        x: Buf,
        dx: Option<Buf>,
        chunk_tokens: usize,
    ) -> Result {
        if let Some(dx) = dx {
            device.zero(dx)?;
        }
        for rows in chunk_ranges(0..inputs.scored.rows(), chunk_tokens) {
            let tokens = inputs.scored.slice(rows.clone());
            let weights = inputs.weights.slice(rows.clone());
            let rewards = inputs.log_probs.slice(rows.clone());
            let seeds = inputs.head_dropout().filter(|_| self.dropout > 0.0).map(|seeds| seeds.slice(rows.clone()));
            let mask = seeds.map(|seeds| Dropout { rate: self.dropout, seeds, salt: DROPOUT_SALT });
            device.scope(|device| {
                let scored_x = device.push([rows.len(), x.cols()], x.dtype())?;
                device.gather(scored_x, x, tokens)?;
                let normed = norm.forward(device, scored_x)?;
                let h = device.push(normed.shape(), DType::F32)?;
                copy_with_dropout(device, h, normed, mask)?;
                device.matmul(rewards, 1.0, &[(h.n(), self.weight.value.t())], &[self.bias])?;

                let Some(dx) = dx else { return Ok(()) };
                if let Some(grad) = self.weight.grad {
                    device.matmul(grad, -1.0, &[(weights.t(), h.n())], &[grad])?;
                }
                // The forward's two buffers are free now, and take their own gradients.
                let d_h = h;
                let d_normed = normed;
                device.matmul(d_h, -1.0, &[(weights.n(), self.weight.value.n())], &[])?;
                copy_with_dropout(device, d_normed, d_h, mask)?;
                norm.backward_in_place(device, scored_x, d_normed)?;
                device.scatter(dx, d_normed, tokens)
            })?;
        }
        Ok(())
    }
}

fn copy_with_dropout(device: &mut Device, out: Buf, x: Buf, mask: Option<Dropout>) -> Result {
    match mask {
        Some(mask) => device.dropout(out, x, mask, false),
        None => device.copy(out, x),
    }
}
