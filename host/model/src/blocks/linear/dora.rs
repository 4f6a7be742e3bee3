//! DoRA's part of a linear layer, as PEFT defines it.
//!
//! Let u(x) = x·Wᵀ + bias + low·Bᵀ be the output with plain LoRA. Each output has a trained magnitude m, and the norm n
//! of its row of W + scale · B·A, which counts as a constant. With c = (m − n) / n,
//!
//! ```text
//! y = u(x) + c ∘ (unscaled − bias), where unscaled = u(dropout(x))
//! ```
//!
//! Without dropout that is m/n ∘ (x·Wᵀ + low·Bᵀ) + bias. As a correction to u(x), it changes no bit while m = n.
//! The backward is:
//!
//! ```text
//! d_low = scale · (dy + c ∘ dy)·B
//! dB    = (dy + c ∘ dy)ᵀ·low
//! dx    = dy·W + dropout((c ∘ dy)·W + d_low·A)
//! dm    = Σ dy ∘ (unscaled − bias) / n
//! ```

use std::ops::Range;

use fthost_backend::{Buf, Device, DoraCorrection, Result, Unbiased};

use super::{Linear, LinearContext, columns_within};
use crate::blocks::lora::{add_through_mask, mask_of, push_dropped};
use crate::params::{FusedDora, FusedLora, FusedModule};

/// The DoRA of one linear layer during one pass.
pub(super) struct DoraPass<'a> {
    linear: &'a Linear,
    fused: &'a FusedLora,
    dora: FusedDora,
    context: LinearContext<'a>,
}

fn magnitude_grad(module: &FusedModule) -> Option<Buf> {
    module.weights.magnitude?.grad
}

impl<'a> DoraPass<'a> {
    /// Returns the layer's DoRA, if the pass gives it any.
    pub fn new(linear: &'a Linear, context: LinearContext<'a>) -> Option<Self> {
        let fused = context.params.lora(linear.index?)?;
        Some(Self { linear, fused, dora: fused.dora?, context })
    }

    /// Whether the magnitudes have gradients, for which a backward needs `unscaled`.
    pub fn is_trained(&self) -> bool {
        self.fused.modules.iter().any(|module| magnitude_grad(module).is_some())
    }

    /// Describes c ∘ `values`, which are these `columns` of a buffer like y.
    fn correction(&self, values: Buf, columns: Range<usize>) -> DoraCorrection {
        DoraCorrection {
            x: Unbiased { values, bias: None },
            magnitudes: self.dora.magnitudes.columns(columns.clone()),
            norms: self.dora.norms.columns(columns),
        }
    }

    /// Describes `values` − bias, where `values` are these `columns` of a buffer like y.
    fn without_bias(&self, values: Buf, columns: Range<usize>) -> Unbiased {
        Unbiased { values, bias: self.linear.bias.map(|bias| bias.columns(columns)) }
    }

    /// Computes `y` += c ∘ (`unscaled` − bias), for these `columns` of both.
    fn correct_output(&self, device: &mut Device, y: Buf, unscaled: Buf, columns: Range<usize>) -> Result {
        let x = self.without_bias(unscaled, columns.clone());
        device.dora_correction(&DoraCorrection { x, ..self.correction(unscaled, columns) }, y, true)
    }

    /// Writes u(dropout(x)) to the columns of `unscaled` that have DoRA. Each module has its own mask.
    fn write_unscaled(&self, device: &mut Device, x: Buf, low: Buf, unscaled: Buf) -> Result {
        for module in &self.fused.modules {
            device.scope(|device| {
                let dropped = push_dropped(device, x, mask_of(module, self.context.dropout_seeds))?;
                let lora_factors = Some((low, self.fused.b));
                self.linear.write_products(
                    device,
                    dropped,
                    self.context,
                    lora_factors,
                    &[unscaled],
                    module.outputs.clone(),
                )
            })?;
        }
        Ok(())
    }

    /// Turns `ys` from u(x) into y. It also writes `keep`, if that is given. The caller frees what it pushes.
    pub fn scale_outputs(&self, device: &mut Device, x: Buf, low: Buf, ys: &[Buf], keep: Option<Buf>) -> Result {
        if self.fused.modules.iter().all(|module| mask_of(module, self.context.dropout_seeds).is_none()) {
            for (y, columns) in columns_within(ys, 0..self.linear.outputs()) {
                if let Some(unscaled) = keep {
                    device.copy(unscaled.columns(columns.clone()), y)?;
                }
                self.correct_output(device, y, y, columns)?;
            }
            return Ok(());
        }
        let unscaled = match keep {
            Some(unscaled) => unscaled,
            None => self.linear.push_output(device, x.rows())?,
        };
        self.write_unscaled(device, x, low, unscaled)?;
        for module in &self.fused.modules {
            for (y, columns) in columns_within(ys, module.outputs.clone()) {
                self.correct_output(device, y, unscaled.columns(columns.clone()), columns)?;
            }
        }
        Ok(())
    }

    /// Pushes dy + c ∘ dy for each of `dys`.
    pub fn push_scaled_grads(&self, device: &mut Device, dys: &[Buf]) -> Result<Vec<Buf>> {
        let mut scaled_dys = Vec::new();
        for (dy, columns) in columns_within(dys, 0..self.linear.outputs()) {
            let scaled = device.push_like(dy)?;
            device.copy(scaled, dy)?;
            device.dora_correction(&self.correction(scaled, columns), scaled, true)?;
            scaled_dys.push(scaled);
        }
        Ok(scaled_dys)
    }

    /// Computes dx += dropout((c ∘ dy)·W + d_low·A), a module at a time.
    pub fn add_masked_input_grad(&self, device: &mut Device, dys: &[Buf], d_low: Buf, dx: Buf) -> Result {
        for module in &self.fused.modules {
            device.scope(|device| {
                let mut terms = Vec::new();
                for (dy, weight, columns) in self.linear.with_weights_within(self.context, dys, module.outputs.clone())
                {
                    let correction = device.push_like(dy)?;
                    device.dora_correction(&self.correction(dy, columns), correction, false)?;
                    terms.push((correction.n(), weight.value.n()));
                }
                terms.push((d_low.columns(module.ranks.clone()).n(), self.fused.a.slice(module.ranks.clone()).n()));
                let unmasked = device.push_like(dx)?;
                device.matmul(unmasked, 1.0, &terms, &[])?;
                add_through_mask(device, dx, unmasked, mask_of(module, self.context.dropout_seeds))
            })?;
        }
        Ok(())
    }

    /// Adds to the magnitudes' gradients. It computes `unscaled` again if the forward has not `kept` it. The caller
    /// frees what it pushes.
    pub fn add_magnitude_grads(&self, device: &mut Device, x: Buf, low: Buf, dys: &[Buf], kept: Option<Buf>) -> Result {
        let unscaled = match kept {
            Some(unscaled) => unscaled,
            None => {
                let unscaled = self.linear.push_output(device, x.rows())?;
                self.write_unscaled(device, x, low, unscaled)?;
                unscaled
            }
        };
        for module in &self.fused.modules {
            let Some(grad) = magnitude_grad(module) else { continue };
            let first = module.outputs.start;
            for (dy, columns) in columns_within(dys, module.outputs.clone()) {
                let grad = grad.columns(columns.start - first..columns.end - first);
                let x = self.without_bias(unscaled.columns(columns.clone()), columns.clone());
                device.add_magnitude_grad(grad, dy, x, self.dora.norms.columns(columns))?;
            }
        }
        Ok(())
    }
}
