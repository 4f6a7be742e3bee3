use fthost_backend::{Buf, DType, Device, Result, chunk_ranges};

use super::{Grad, Linear, LinearContext, RmsNorm};
use crate::{Inputs, ParamBindings};

/// log_probs = log softmax(lm_head(norm(x)) / temperature)[target], and loss = -Σ weights · log_probs.
///
/// Logits exist only for scored tokens, a chunk at a time, so the backward is fused with the forward.
pub(crate) struct Head {
    pub norm: RmsNorm,
    pub lm_head: Linear, // [vocab, hidden]
}

impl Head {
    /// Pushes the logits of every row of `x`, in f32.
    pub fn logits(&self, device: &mut Device, params: &ParamBindings, x: Buf) -> Result<Buf> {
        let h = self.norm.forward(device, x)?;
        let logits = device.push([x.rows(), self.lm_head.weight.value.rows()], DType::F32)?;
        self.lm_head.forward(device, h, LinearContext { params, dropout_seeds: None }, &[logits], None).map(|()| logits)
    }

    /// Writes `inputs.log_probs`. In training, it also writes the loss's gradient to `dx`.
    pub fn score(
        &self,
        device: &mut Device,
        params: &ParamBindings,
        inputs: &Inputs,
        x: Buf,
        dx: Option<Buf>,
        chunk: usize,
    ) -> Result {
        dx.map_or(Ok(()), |dx| device.zero(dx))?;
        chunk_ranges(0..inputs.scored.rows(), chunk).try_for_each(|rows| {
            let columns =
                [inputs.scored, inputs.scored_dropout_seeds, inputs.targets, inputs.weights, inputs.log_probs];
            let [tokens, dropout_seeds, targets, weights, log_probs] = columns.map(|buf| buf.slice(rows.clone()));
            let context = LinearContext { params, dropout_seeds: dx.and(Some(dropout_seeds)) };
            device.scope(|device| {
                let picked = device.push([rows.len(), x.cols()], x.dtype())?;
                device.gather(picked, x, tokens)?;
                let h = self.norm.forward(device, picked)?;
                let logits = device.push([rows.len(), self.lm_head.weight.value.rows()], h.dtype())?;
                self.lm_head.forward(device, h, context, &[logits], None)?;
                device.cross_entropy(logits, targets, weights, log_probs, inputs.temperature)?;

                let Some(dx) = dx else { return Ok(()) };
                let d_logits = logits;
                let grad = device.push_like(h)?;
                self.lm_head.backward(device, h, context, &[d_logits], Grad::WriteTo(grad))?;
                self.norm.backward_in_place(device, picked, grad)?;
                device.scatter(dx, grad, tokens)
            })
        })
    }
}
