use std::ops::Range;

use fthost_backend::{Buf, DType, Device, Dropout, Result};

use crate::loader::Loader;
use crate::params::{LinearId, LoraWeights, ParamBindings, Weight};

/// y = x·Wᵀ + bias + scale · (dropout(x)·Aᵀ)·Bᵀ
///
/// A fused matrix writes y to several buffers, which share its columns out in order.
pub(crate) struct Linear {
    pub name: String,
    pub weight: Weight, // [out, in]
    bias: Option<Buf>,  // [1, out]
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

/// What becomes of the gradient for an input.
#[derive(Clone, Copy)]
pub(crate) enum Grad {
    Unwanted,
    WriteTo(Buf),
    AddTo(Buf),
}

impl LoraWeights {
    fn mask(&self, dropout_seeds: Option<Buf>) -> Option<Dropout> {
        Some(Dropout { rate: self.dropout, seeds: dropout_seeds.filter(|_| self.dropout > 0.0)?, salt: self.salt })
    }

    /// Pushes dropout(x), and low = scale · dropout(x)·Aᵀ.
    fn down(&self, device: &mut Device, x: Buf, dropout_seeds: Option<Buf>) -> Result<(Buf, Buf)> {
        let mut dropped = x;
        if let Some(mask) = self.mask(dropout_seeds) {
            dropped = device.push_like(x)?;
            device.dropout(dropped, x, mask, false)?;
        }
        let low = device.push([x.rows(), self.a.value.rows()], x.dtype())?;
        device.matmul(low, self.scale, &[(dropped.n(), self.a.value.t())], &[])?;
        Ok((dropped, low))
    }
}

/// Each output, with its rows of the weight.
fn shares(outputs: &[Buf]) -> impl Iterator<Item = (Buf, Range<usize>)> {
    outputs.iter().scan(0, |end, y| {
        *end += y.cols();
        Some((*y, *end - y.cols()..*end))
    })
}

/// `buf` itself if it is of this type, or else a copy that is pushed.
fn as_type(device: &mut Device, buf: Buf, dtype: DType) -> Result<Buf> {
    if buf.dtype() == dtype {
        return Ok(buf);
    }
    let copy = device.push(buf.shape(), dtype)?;
    device.copy(copy, buf).map(|()| copy)
}

impl Linear {
    /// Loads a layer that may take LoRA.
    pub fn load(loader: &mut Loader, name: String, shape: [usize; 2], bias: bool) -> fthost_types::Result<Self> {
        let id = loader.register_linear(&name, shape);
        Ok(Self { id: Some(id), ..Self::load_without_lora(loader, name, shape, bias)? })
    }

    pub fn load_without_lora(
        loader: &mut Loader,
        name: String,
        shape: [usize; 2],
        bias: bool,
    ) -> fthost_types::Result<Self> {
        let weight = loader.matrix(&format!("{name}.weight"), shape)?;
        let bias = bias.then(|| loader.vector(&format!("{name}.bias"), shape[0])).transpose()?;
        Ok(Self { name, weight, bias, id: None })
    }

    /// Makes a layer without a bias from a matrix that is loaded already. It may take LoRA.
    pub fn from_weight(loader: &mut Loader, name: String, weight: Weight) -> Self {
        let id = loader.register_linear(&name, weight.value.shape());
        Self { name, weight, bias: None, id: Some(id) }
    }

    fn lora<'a>(&self, context: LinearContext<'a>) -> Option<&'a LoraWeights> {
        context.params.lora(self.id?)
    }

    /// Writes y, plus `residual` if there is one. Without `dropout_seeds`, there is no dropout.
    pub fn forward(
        &self,
        device: &mut Device,
        x: Buf,
        context: LinearContext,
        ys: &[Buf],
        residual: Option<Buf>,
    ) -> Result {
        device.scope(|device| {
            let low = self
                .lora(context)
                .map(|lora| lora.down(device, x, context.dropout_seeds).map(|(_, low)| (lora, low)))
                .transpose()?;
            shares(ys).try_for_each(|(y, rows)| {
                let mut terms = vec![(x.n(), self.weight.value.slice(rows.clone()).t())];
                terms.extend(low.map(|(lora, low)| (low.n(), lora.b.value.slice(rows.clone()).t())));
                let bias = self.bias.map(|bias| bias.with_cols(1).slice(rows).with_cols(y.cols()));
                device.matmul(y, 1.0, &terms, &bias.into_iter().chain(residual).collect::<Vec<_>>())
            })
        })
    }

    /// With d_low = scale · dy·B: dB = dyᵀ·low, dA = d_lowᵀ·dropout(x), dx = dy·W + dropout(d_low·A).
    pub fn backward(&self, device: &mut Device, x: Buf, context: LinearContext, dys: &[Buf], dx: Grad) -> Result {
        device.scope(|device| {
            let dys = dys.iter().map(|dy| as_type(device, *dy, x.dtype())).collect::<Result<Vec<_>>>()?;
            // Adds to the gradient of `weight`, whose input was `input`, and gives the terms of dy·weight.
            let through = |device: &mut Device, weight: Weight, input: Buf| {
                let each = shares(&dys).map(|(dy, rows)| (dy, weight.slice(rows)));
                each.map(|(dy, part)| part.add_grad(device, dy.t(), input.n()).map(|()| (dy.n(), part.value.n())))
                    .collect::<Result<Vec<_>>>()
            };
            let mut terms = through(device, self.weight, x)?;
            let mut masked = None;
            if let Some(lora) = self.lora(context) {
                let (dropped, low) = lora.down(device, x, context.dropout_seeds)?;
                let d_low = device.push_like(low)?;
                let through_b = through(device, lora.b, low)?;
                device.matmul(d_low, lora.scale, &through_b, &[])?;
                lora.a.add_grad(device, d_low.t(), dropped.n())?;
                let through_lora = (d_low.n(), lora.a.value.n());
                match lora.mask(context.dropout_seeds) {
                    None => terms.push(through_lora),
                    Some(mask) => masked = Some((through_lora, mask, dropped)),
                }
            }
            let (dx, earlier) = match dx {
                Grad::Unwanted => return Ok(()),
                Grad::WriteTo(dx) => (dx, None),
                Grad::AddTo(dx) => (dx, Some(dx)),
            };
            device.matmul(dx, 1.0, &terms, earlier.as_slice())?;
            if let Some((through_lora, mask, spare)) = masked {
                device.matmul(spare, 1.0, &[through_lora], &[])?;
                device.dropout(dx, spare, mask, true)?;
            }
            Ok(())
        })
    }
}
