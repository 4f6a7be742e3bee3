//! A linear layer, with the LoRA that a pass binds to it.

use std::ops::Range;

use fthost_backend::{Buf, DType, Device, Dropout, Operand, Result};

use crate::loader::Loader;
use crate::params::{LinearId, LoraWeights, ParamBindings, Weight};

/// y = x·Wᵀ + bias + scale · (dropout(x)·Aᵀ)·Bᵀ
///
/// A fused matrix writes y to several buffers, which share its columns out in order.
pub(crate) struct Linear {
    pub name: String,
    pub weight: Weight, // [out, in]
    bias: Option<Buf>,  // [1, out]
    /// A layer that cannot take LoRA has no id.
    id: Option<LinearId>,
}

/// What a pass brings to every linear layer.
#[derive(Clone, Copy)]
pub(crate) struct LinearContext<'a> {
    pub params: &'a ParamBindings,
    /// A seed for each row of x. Only training has seeds, and without them there is no dropout.
    pub dropout_seeds: Option<Buf>, // [tokens, 1]
}

impl LinearContext<'_> {
    /// Narrows the context to a chunk of the tokens.
    pub fn slice(self, rows: Range<usize>) -> Self {
        Self { dropout_seeds: self.dropout_seeds.map(|seeds| seeds.slice(rows)), ..self }
    }
}

/// What a backward does with the gradient for its input.
#[derive(Clone, Copy)]
pub(crate) enum InputGrad {
    Skip,
    WriteTo(Buf),
    AddTo(Buf),
}

/// The two factors of one product in the sum that `matmul` computes.
type Term = (Operand, Operand);

/// The first half of LoRA's forward.
struct LoraDown<'a> {
    lora: &'a LoraWeights,
    mask: Option<Dropout>,
    /// dropout(x), which is x itself if there is no mask.
    dropped: Buf, // [tokens, in]
    /// scale · dropout(x)·Aᵀ
    low: Buf, // [tokens, rank]
}

/// Pairs each output of a fused matrix with its rows of the weight.
fn with_weight_rows(outputs: &[Buf]) -> Vec<(Buf, Range<usize>)> {
    let mut parts = Vec::new();
    let mut start = 0;
    for &y in outputs {
        parts.push((y, start..start + y.cols()));
        start += y.cols();
    }
    parts
}

/// Returns `buf` itself if it has this type, and otherwise pushes a converted copy.
fn cast(device: &mut Device, buf: Buf, dtype: DType) -> Result<Buf> {
    if buf.dtype() == dtype {
        return Ok(buf);
    }
    let copy = device.push(buf.shape(), dtype)?;
    device.copy(copy, buf)?;
    Ok(copy)
}

/// For y = input·weightᵀ, adds dyᵀ·input to the gradient of `weight`, and returns the terms of dy·weight.
fn backward_through(device: &mut Device, weight: Weight, input: Buf, dys: &[Buf]) -> Result<Vec<Term>> {
    let mut terms = Vec::new();
    for (dy, rows) in with_weight_rows(dys) {
        let part = weight.slice(rows);
        part.add_grad(device, dy.t(), input.n())?;
        terms.push((dy.n(), part.value.n()));
    }
    Ok(terms)
}

impl Linear {
    /// Loads a layer that may take LoRA.
    pub fn load(loader: &mut Loader, name: String, shape: [usize; 2], has_bias: bool) -> fthost_types::Result<Self> {
        let id = loader.register_linear(&name, shape);
        Ok(Self { id: Some(id), ..Self::load_without_lora(loader, name, shape, has_bias)? })
    }

    pub fn load_without_lora(
        loader: &mut Loader,
        name: String,
        shape: [usize; 2],
        has_bias: bool,
    ) -> fthost_types::Result<Self> {
        let weight = loader.matrix(&format!("{name}.weight"), shape)?;
        let bias = if has_bias { Some(loader.vector(&format!("{name}.bias"), shape[0])?) } else { None };
        Ok(Self { name, weight, bias, id: None })
    }

    /// Makes a layer without a bias from a matrix that is loaded already. It may take LoRA.
    pub fn from_weight(loader: &mut Loader, name: String, weight: Weight) -> Self {
        let id = loader.register_linear(&name, weight.value.shape());
        Self { name, weight, bias: None, id: Some(id) }
    }

    /// Pushes dropout(x) and low = scale · dropout(x)·Aᵀ, if the pass gives this layer LoRA.
    fn lora_down<'a>(&self, device: &mut Device, x: Buf, context: LinearContext<'a>) -> Result<Option<LoraDown<'a>>> {
        let Some(lora) = self.id.and_then(|id| context.params.lora(id)) else { return Ok(None) };
        let mask = match context.dropout_seeds {
            Some(seeds) if lora.dropout > 0.0 => Some(Dropout { rate: lora.dropout, seeds, salt: lora.salt }),
            _ => None,
        };
        let mut dropped = x;
        if let Some(mask) = mask {
            dropped = device.push_like(x)?;
            device.dropout(dropped, x, mask, false)?;
        }
        let low = device.push([x.rows(), lora.a.value.rows()], x.dtype())?;
        device.matmul(low, lora.scale, &[(dropped.n(), lora.a.value.t())], &[])?;
        Ok(Some(LoraDown { lora, mask, dropped, low }))
    }

    /// Writes y to `ys`, plus `residual` if there is one.
    pub fn forward(
        &self,
        device: &mut Device,
        x: Buf,
        context: LinearContext,
        ys: &[Buf],
        residual: Option<Buf>,
    ) -> Result {
        device.scope(|device| {
            let down = self.lora_down(device, x, context)?;
            for (y, rows) in with_weight_rows(ys) {
                let mut terms = vec![(x.n(), self.weight.value.slice(rows.clone()).t())];
                if let Some(LoraDown { lora, low, .. }) = down {
                    terms.push((low.n(), lora.b.value.slice(rows.clone()).t()));
                }
                let mut addends = Vec::new();
                if let Some(bias) = self.bias {
                    addends.push(bias.with_cols(1).slice(rows).with_cols(y.cols()));
                }
                if let Some(residual) = residual {
                    addends.push(residual);
                }
                device.matmul(y, 1.0, &terms, &addends)?;
            }
            Ok(())
        })
    }

    /// With d_low = scale · dy·B: dB = dyᵀ·low, dA = d_lowᵀ·dropout(x), dx = dy·W + dropout(d_low·A).
    pub fn backward(&self, device: &mut Device, x: Buf, context: LinearContext, dys: &[Buf], dx: InputGrad) -> Result {
        device.scope(|device| {
            let dys = dys.iter().map(|dy| cast(device, *dy, x.dtype())).collect::<Result<Vec<_>>>()?;
            let mut dx_terms = backward_through(device, self.weight, x, &dys)?;
            // Under dropout, d_low·A must go through the mask, so it cannot join the sum with dy·W.
            let mut masked_term = None;
            if let Some(LoraDown { lora, mask, dropped, low }) = self.lora_down(device, x, context)? {
                let d_low = device.push_like(low)?;
                let d_low_terms = backward_through(device, lora.b, low, &dys)?;
                device.matmul(d_low, lora.scale, &d_low_terms, &[])?;
                lora.a.add_grad(device, d_low.t(), dropped.n())?;
                let lora_term = (d_low.n(), lora.a.value.n());
                match mask {
                    None => dx_terms.push(lora_term),
                    // Nothing reads dropout(x) again, so its buffer serves as scratch.
                    Some(mask) => masked_term = Some((lora_term, mask, dropped)),
                }
            }
            let (dx, addend) = match dx {
                InputGrad::Skip => return Ok(()),
                InputGrad::WriteTo(dx) => (dx, None),
                InputGrad::AddTo(dx) => (dx, Some(dx)),
            };
            device.matmul(dx, 1.0, &dx_terms, addend.as_slice())?;
            if let Some((lora_term, mask, scratch)) = masked_term {
                device.matmul(scratch, 1.0, &[lora_term], &[])?;
                device.dropout(dx, scratch, mask, true)?;
            }
            Ok(())
        })
    }
}
