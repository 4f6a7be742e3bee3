//! The head's linear layer, in which a pass may replace the rows of some tokens.

use fthost_backend::{Buf, Device, Result};

use super::linear::{KeptLow, Linear, LinearContext};
use crate::loader::Loader;
use crate::params::{Weight, add_grad};
use crate::replacements::TokenRows;

/// The most copies in one operation, which bounds the list of them.
const COPIES_AT_ONCE: usize = 1024;

/// logits = h·Wᵀ, except that a token with a trained row r has the logit h·r.
///
/// The frozen product stays one whole matmul. The logits of the trained rows are a narrow product of their own, which
/// is copied over their columns.
pub(crate) struct LmHead {
    linear: Linear, // [vocab, hidden]
}

/// Copies between the trained tokens' columns of `logits` and `narrow`, which has a column for each trained row.
/// `orient` makes the `(out, x)` of a copy from the columns of `logits` and those of `narrow`.
fn copy_columns(
    device: &mut Device,
    trained: &TokenRows,
    logits: Buf,
    narrow: Buf,
    orient: fn(Buf, Buf) -> (Buf, Buf),
) -> Result {
    for runs in trained.runs.chunks(COPIES_AT_ONCE) {
        let copies = runs.iter().map(|run| orient(logits.columns(run.ids.clone()), narrow.columns(run.rows.clone())));
        device.copy_many(&copies.collect::<Vec<_>>())?;
    }
    Ok(())
}

impl LmHead {
    /// Makes the head called `name` from a matrix that is loaded already, which may be that of the embedding.
    pub fn new(loader: &mut Loader, name: &str, weight: Weight) -> Self {
        Self { linear: Linear::from_weight(loader, name.to_owned(), weight) }
    }

    /// The size of the vocabulary.
    pub fn outputs(&self) -> usize {
        self.linear.outputs()
    }

    /// Pushes a buffer for the logits.
    pub fn push_output(&self, device: &mut Device, tokens: usize) -> Result<Buf> {
        self.linear.push_output(device, tokens)
    }

    /// Pushes what a forward keeps for the backward, if the pass gives the head LoRA.
    pub fn push_low(&self, device: &mut Device, context: LinearContext, tokens: usize) -> Result<KeptLow> {
        self.linear.push_low(device, context, tokens)
    }

    fn trained_rows<'a>(&self, context: LinearContext<'a>) -> Option<&'a TokenRows> {
        context.params.replacements.token_rows(self.linear.first_module())
    }

    /// Writes `logits`.
    pub fn forward(&self, device: &mut Device, h: Buf, context: LinearContext, logits: Buf, keep: KeptLow) -> Result {
        self.linear.forward(device, h, context, &[logits], keep)?;
        let Some(trained) = self.trained_rows(context) else { return Ok(()) };
        let rows = trained.rows.value;
        device.scope(|device| {
            let narrow = device.push([h.rows(), rows.rows()], logits.dtype())?;
            device.matmul(narrow, 1.0, &[(h.n(), rows.t())], &[])?;
            copy_columns(device, trained, logits, narrow, |logits, narrow| (logits, narrow))
        })
    }

    /// Writes `dh`, and adds to the gradients of the trained weights. It may overwrite `d_logits`.
    pub fn backward(
        &self,
        device: &mut Device,
        h: Buf,
        context: LinearContext,
        d_logits: Buf,
        kept: KeptLow,
        dh: Buf,
    ) -> Result {
        let Some(trained) = self.trained_rows(context) else {
            return self.linear.backward(device, h, context, &[d_logits], kept, Some(dh));
        };
        let Weight { value: rows, grad } = trained.rows;
        device.scope(|device| {
            let d_narrow = device.push([h.rows(), rows.rows()], dh.dtype())?;
            copy_columns(device, trained, d_logits, d_narrow, |d_logits, d_narrow| (d_narrow, d_logits))?;
            // The frozen rows of the trained tokens had no part in the logits, so they get no part in dh.
            let zeros = device.push_zeroed(d_narrow.shape(), d_logits.dtype())?;
            copy_columns(device, trained, d_logits, zeros, |d_logits, zeros| (d_logits, zeros))?;
            self.linear.backward(device, h, context, &[d_logits], kept, Some(dh))?;
            device.matmul(dh, 1.0, &[(d_narrow.n(), rows.n())], &[dh])?;
            add_grad(device, grad, d_narrow.t(), h.n())
        })
    }
}
