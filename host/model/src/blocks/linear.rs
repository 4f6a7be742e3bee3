//! A linear layer, with the LoRA that a pass binds to it.

mod dora;

use std::ops::Range;

use fthost_backend::{Buf, DType, Device, Operand, Result};

use self::dora::DoraPass;
use super::linear_modules::LinearModules;
use super::lora::LoraPass;
use crate::loader::{Loader, MatrixSpec};
use crate::params::{ParamBindings, Weight, add_grad};
use crate::replacements::ModuleId;

/// y = x·Wᵀ + bias + low·Bᵀ, where low = scale · dropout(x)·Aᵀ is LoRA's low-rank activation.
/// With DoRA, [`DoraPass`] then scales each output.
///
/// Modules that have the same input, such as `q_proj`, `k_proj` and `v_proj`, are fused into one `Linear`. Their
/// matrices are stacked, and their outputs lie side by side in y.
pub(crate) struct Linear {
    /// W is one matrix, unless the modules' matrices cannot be stacked. It then has a part for each module.
    parts: Vec<Weight>, // [out, in] together
    bias: Option<Buf>, // [1, out]
    modules: LinearModules,
    /// The index under which a pass binds LoRA. A layer that cannot take LoRA has none.
    index: Option<usize>,
    activations: DType,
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

/// The buffers in which a forward keeps the adapter's activations for the backward, which computes again whatever has
/// no buffer.
#[derive(Clone, Copy)]
pub(crate) struct KeptLow {
    /// LoRA's low-rank activation.
    low: Option<Buf>, // [tokens, rank]
    /// The output that DoRA scales.
    unscaled: Option<Buf>, // [tokens, out]
}

impl KeptLow {
    pub const NONE: Self = Self { low: None, unscaled: None };

    pub fn slice(self, rows: Range<usize>) -> Self {
        let slice = |kept: Buf| kept.slice(rows.clone());
        Self { low: self.low.map(slice), unscaled: self.unscaled.map(slice) }
    }
}

/// The second half of a backward, which needs x. Its buffers are on the stack.
#[must_use]
pub(crate) struct WeightGrads<'a> {
    linear: &'a Linear,
    context: LinearContext<'a>,
    dys: Vec<Buf>,
    /// The gradient for low·Bᵀ. It is `dys` itself, unless DoRA scales it.
    lora_dys: Vec<Buf>,
    /// The layer's LoRA, with d_low = scale · lora_dy·B.
    lora: Option<(LoraPass<'a>, Buf)>,
}

/// `bufs` share the columns of y out in order. This returns their parts within `wanted`, each with its columns of y.
fn columns_within(bufs: &[Buf], wanted: Range<usize>) -> Vec<(Buf, Range<usize>)> {
    let mut found = Vec::new();
    let mut start = 0;
    for buf in bufs {
        let shared = wanted.start.max(start)..wanted.end.min(start + buf.cols());
        if !shared.is_empty() {
            found.push((buf.columns(shared.start - start..shared.end - start), shared));
        }
        start += buf.cols();
    }
    found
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

impl Linear {
    /// Loads one module that may take LoRA.
    pub fn load(loader: &mut Loader, name: String, shape: [usize; 2], has_bias: bool) -> fthost_types::Result<Self> {
        Self::load_fused(loader, &[MatrixSpec { name, shape }], has_bias)
    }

    /// Loads projections of one input that may take LoRA. `names` has a module's name for each of the `widths`, or the
    /// one name of a module that a checkpoint stores fused.
    pub fn load_projections(
        loader: &mut Loader,
        layer: &str,
        names: &[&str],
        inputs: usize,
        widths: &[usize],
        has_bias: bool,
    ) -> fthost_types::Result<Self> {
        let mut modules = Vec::new();
        for (name, widths) in names.iter().zip(widths.chunks(widths.len() / names.len())) {
            modules.push(MatrixSpec { name: format!("{layer}.{name}"), shape: [widths.iter().sum(), inputs] });
        }
        Self::load_fused(loader, &modules, has_bias)
    }

    fn load_fused(loader: &mut Loader, modules: &[MatrixSpec], has_bias: bool) -> fthost_types::Result<Self> {
        Ok(Self::load_without_lora(loader, modules, has_bias)?.registered(loader, modules))
    }

    /// Records the layer's `modules` as ones that may take LoRA, each with its rows of W.
    fn registered(self, loader: &mut Loader, modules: &[MatrixSpec]) -> Self {
        let first_module = loader.linears.len();
        let index = Some(loader.register_linear(modules));
        for (number, module) in loader.linears[first_module..].iter_mut().enumerate() {
            let first_row = module.id.first_output;
            module.matrix = Some(match &self.parts[..] {
                [stacked] => stacked.value.slice(first_row..first_row + module.shape[0]),
                separate => separate[number].value,
            });
        }
        Self { index, ..self }
    }

    pub fn load_without_lora(
        loader: &mut Loader,
        modules: &[MatrixSpec],
        has_bias: bool,
    ) -> fthost_types::Result<Self> {
        let (parts, bias) = loader.linear_weights(modules, has_bias)?;
        let modules = LinearModules::register(loader, modules);
        Ok(Self { parts, bias, modules, index: None, activations: loader.storage.activations })
    }

    /// Loads a module that is never quantized. It takes no LoRA, unless [`Self::taking_lora`] follows.
    pub fn load_unquantized(
        loader: &mut Loader,
        name: &str,
        shape: [usize; 2],
        has_bias: bool,
    ) -> fthost_types::Result<Self> {
        let weight = loader.unquantized_matrix(&format!("{name}.weight"), shape)?;
        let bias = has_bias.then(|| loader.vector(&format!("{name}.bias"), shape[0])).transpose()?;
        let modules = LinearModules::register_unquantized(loader, name, shape);
        Ok(Self { parts: vec![weight], bias, modules, index: None, activations: loader.storage.activations })
    }

    /// Lets a layer of one module take LoRA, under the name of that module.
    pub fn taking_lora(self, loader: &mut Loader, name: String) -> Self {
        let shape = [self.outputs(), self.parts[0].value.cols()];
        self.registered(loader, &[MatrixSpec { name, shape }])
    }

    /// Makes a layer without a bias from a matrix that is loaded already. It may take LoRA.
    pub fn from_weight(loader: &mut Loader, name: String, weight: Weight) -> Self {
        let activations = loader.storage.activations;
        let modules = LinearModules::register_unquantized(loader, &name, weight.value.shape());
        Self { parts: vec![weight], bias: None, modules, index: None, activations }.taking_lora(loader, name)
    }

    /// The module that has the first columns of y.
    pub(super) fn first_module(&self) -> ModuleId {
        self.modules.first()
    }

    /// The number of columns in y.
    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.value.rows()).sum()
    }

    /// Pushes a buffer for y, or for its gradient.
    pub fn push_output(&self, device: &mut Device, tokens: usize) -> Result<Buf> {
        device.push([tokens, self.outputs()], self.activations)
    }

    /// Pushes what a forward keeps for the backward, if the pass gives this layer LoRA.
    pub fn push_low(&self, device: &mut Device, context: LinearContext, tokens: usize) -> Result<KeptLow> {
        let low = self.lora(context).map(|lora| lora.push_low(device, tokens)).transpose()?;
        let keeps_unscaled = DoraPass::new(self, context).is_some_and(|dora| dora.is_trained());
        let unscaled = keeps_unscaled.then(|| self.push_output(device, tokens)).transpose()?;
        Ok(KeptLow { low, unscaled })
    }

    fn lora<'a>(&self, context: LinearContext<'a>) -> Option<LoraPass<'a>> {
        Some(LoraPass::new(context.params.lora(self.index?)?, context.dropout_seeds))
    }

    /// Cuts `ys` where the parts of W meet, and returns each piece with its rows of W and its columns of y.
    fn with_weights(&self, context: LinearContext, ys: &[Buf]) -> Vec<(Buf, Weight, Range<usize>)> {
        self.with_weights_within(context, ys, 0..self.outputs())
    }

    /// Works like [`Self::with_weights`], for the `wanted` columns of y alone.
    fn with_weights_within(
        &self,
        context: LinearContext,
        ys: &[Buf],
        wanted: Range<usize>,
    ) -> Vec<(Buf, Weight, Range<usize>)> {
        let mut pieces = Vec::new();
        let mut start = 0;
        for part in self.modules.parts(&self.parts, &context.params.replacements) {
            let end = start + part.value.rows();
            for (y, columns) in columns_within(ys, wanted.start.max(start)..wanted.end.min(end)) {
                pieces.push((y, part.slice(columns.start - start..columns.end - start), columns));
            }
            start = end;
        }
        pieces
    }

    /// Writes the `wanted` columns of x·Wᵀ + bias + low·Bᵀ to those of `ys`. `lora_factors` are low and B.
    fn write_products(
        &self,
        device: &mut Device,
        x: Buf,
        context: LinearContext,
        lora_factors: Option<(Buf, Buf)>,
        ys: &[Buf],
        wanted: Range<usize>,
    ) -> Result {
        for (y, weight, columns) in self.with_weights_within(context, ys, wanted) {
            let mut terms = vec![(x.n(), weight.value.t())];
            if let Some((low, b)) = lora_factors {
                terms.push((low.n(), b.slice(columns.clone()).t()));
            }
            let bias = self.bias.map(|bias| bias.columns(columns));
            device.matmul(y, 1.0, &terms, bias.as_slice())?;
        }
        Ok(())
    }

    /// Writes y to `ys`, which share its columns out in order. One buffer is fastest, since it takes one product.
    pub fn forward(&self, device: &mut Device, x: Buf, context: LinearContext, ys: &[Buf], keep: KeptLow) -> Result {
        device.scope(|device| {
            let mut lora_factors = None;
            if let Some(lora) = self.lora(context) {
                let low = match keep.low {
                    Some(low) => low,
                    None => lora.push_low(device, x.rows())?,
                };
                lora.project_down(device, x, low)?;
                lora_factors = Some((low, lora.fused.b));
            }
            self.write_products(device, x, context, lora_factors, ys, 0..self.outputs())?;
            if let Some((dora, (low, _))) = DoraPass::new(self, context).zip(lora_factors) {
                dora.scale_outputs(device, x, low, ys, keep.unscaled)?;
            }
            Ok(())
        })
    }

    /// Writes `dx` if it is given, and adds to the gradients of the trained weights.
    pub fn backward(
        &self,
        device: &mut Device,
        x: Buf,
        context: LinearContext,
        dys: &[Buf],
        kept: KeptLow,
        dx: Option<Buf>,
    ) -> Result {
        device.scope(|device| self.input_grad(device, context, dys, dx)?.accumulate(device, x, kept))
    }

    /// Runs the first half of a backward, which does not need x: dx = dy·W + dropout(d_low·A), where
    /// d_low = scale · dy·B. [`DoraPass`] has the formulas for DoRA.
    pub fn input_grad<'a>(
        &'a self,
        device: &mut Device,
        context: LinearContext<'a>,
        dys: &[Buf],
        dx: Option<Buf>,
    ) -> Result<WeightGrads<'a>> {
        let dys = dys.iter().map(|dy| cast(device, *dy, self.activations)).collect::<Result<Vec<_>>>()?;
        let dora = DoraPass::new(self, context);
        let lora_dys = match &dora {
            Some(dora) => dora.push_scaled_grads(device, &dys)?,
            None => dys.clone(),
        };
        let mut lora_and_d_low = None;
        if let Some(lora) = self.lora(context) {
            let d_low = lora.push_low(device, dys[0].rows())?;
            // A product for each module skips the zeros of the fused B.
            for module in &lora.fused.modules {
                let b = lora.fused.b.columns(module.ranks.clone());
                let pieces = columns_within(&lora_dys, module.outputs.clone());
                let terms: Vec<_> = pieces.into_iter().map(|(dy, rows)| (dy.n(), b.slice(rows).n())).collect();
                device.matmul(d_low.columns(module.ranks.clone()), module.weights.scale, &terms, &[])?;
            }
            lora_and_d_low = Some((lora, d_low));
        }
        if let Some(dx) = dx {
            let through_weights = |dys: &[Buf]| -> Vec<(Operand, Operand)> {
                self.with_weights(context, dys).into_iter().map(|(dy, weight, _)| (dy.n(), weight.value.n())).collect()
            };
            match &lora_and_d_low {
                // Under dropout, d_low·A must go through the masks, so it cannot join the sum with dy·W.
                Some((lora, d_low)) if lora.has_masks() => {
                    device.matmul(dx, 1.0, &through_weights(&dys), &[])?;
                    match &dora {
                        Some(dora) => dora.add_masked_input_grad(device, &dys, *d_low, dx)?,
                        None => lora.add_masked_input_grad(device, *d_low, dx)?,
                    }
                }
                Some((lora, d_low)) => {
                    let mut terms = through_weights(&lora_dys);
                    terms.push((d_low.n(), lora.fused.a.n()));
                    device.matmul(dx, 1.0, &terms, &[])?;
                }
                None => device.matmul(dx, 1.0, &through_weights(&dys), &[])?,
            }
        }
        Ok(WeightGrads { linear: self, context, dys, lora_dys, lora: lora_and_d_low })
    }
}

impl WeightGrads<'_> {
    /// Adds to the gradients of the weights that are trained: dW = dyᵀ·x, dA = d_lowᵀ·dropout(x) and dB = dyᵀ·low.
    pub fn accumulate(self, device: &mut Device, x: Buf, kept: KeptLow) -> Result {
        for (dy, weight, _) in self.linear.with_weights(self.context, &self.dys) {
            add_grad(device, weight.grad, dy.t(), x.n())?;
        }
        let Some((lora, d_low)) = self.lora else { return Ok(()) };
        let low = match kept.low {
            Some(low) => low,
            None => lora.push_low(device, x.rows())?,
        };
        lora.add_a_grad(device, x, d_low, kept.low.is_none().then_some(low))?;
        for module in &lora.fused.modules {
            let first = module.outputs.start;
            for (dy, columns) in columns_within(&self.lora_dys, module.outputs.clone()) {
                let b = module.weights.b.slice(columns.start - first..columns.end - first);
                add_grad(device, b.grad, dy.t(), low.columns(module.ranks.clone()).n())?;
            }
        }
        if let Some(dora) = DoraPass::new(self.linear, self.context) {
            dora.add_magnitude_grads(device, x, low, &self.dys, kept.unscaled)?;
        }
        Ok(())
    }
}
