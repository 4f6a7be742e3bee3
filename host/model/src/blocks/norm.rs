//! RMSNorm.

use fthost_backend::{Buf, DType, Device, HeadNorm, Result, chunk_ranges};

use super::residual::Residual;
use crate::loader::Loader;
use crate::params::ParamBindings;
use crate::replacements::{ModuleId, ModuleKind};

/// The most elements whose products are held at once for the gradient of a weight.
const CHUNK_ELEMENTS: usize = 1 << 19;

#[derive(Clone, Copy, Debug)]
pub(crate) struct NormSpec {
    /// The module's name. For a norm in a layer, it is relative to that layer.
    pub name: &'static str,
    pub eps: f32,
    /// Whether the norm multiplies by 1 + weight, as Gemma 3's and Qwen3.5's do.
    pub adds_one: bool,
}

/// A norm with its frozen weight. It computes once [`Self::bound`] has given it the weight of a pass.
#[derive(Clone, Copy)]
pub(crate) struct RmsNorm {
    frozen: BoundNorm,
    /// A norm whose weight is no module's `weight` cannot be trained, and has no id.
    module: Option<ModuleId>,
}

/// y = x / √(mean(x²) + eps) · weight, over each run of `weight`'s width: a token or a group.
///
/// Each of its backwards also adds to the weight's gradient, if the weight is trained.
#[derive(Clone, Copy)]
pub(crate) struct BoundNorm {
    weight: Buf, // [groups, width]
    eps: f32,
    output_dtype: DType,
    trained: Option<WeightGrad>,
}

#[derive(Clone, Copy)]
struct WeightGrad {
    grad: Buf, // [1, groups · width]
    /// A column of ones, whose product with a matrix sums its rows.
    ones: Buf,
}

impl NormSpec {
    /// Describes a norm that multiplies by its weight as it is stored.
    pub const fn new(name: &'static str, eps: f32) -> Self {
        Self { name, eps, adds_one: false }
    }

    /// Loads a norm whose `name` is its full name.
    pub fn load(self, loader: &mut Loader, width: usize) -> fthost_types::Result<RmsNorm> {
        self.load_as(loader, self.name, width)
    }

    /// Loads the norm as a part of the layer called `layer`.
    pub fn load_in(self, loader: &mut Loader, layer: &str, width: usize) -> fthost_types::Result<RmsNorm> {
        self.load_as(loader, &format!("{layer}.{}", self.name), width)
    }

    fn load_as(self, loader: &mut Loader, module: &str, width: usize) -> fthost_types::Result<RmsNorm> {
        if !self.adds_one {
            return RmsNorm::load(loader, module, width, self.eps);
        }
        let weight = loader.vector_plus_one(&format!("{module}.weight"), width)?;
        let module = Some(loader.register_replaceable(module, ModuleKind::Norm { adds_one: true }, &[width]));
        Ok(RmsNorm { module, ..RmsNorm::with_weight(loader, weight, self.eps) })
    }
}

impl RmsNorm {
    pub fn load(loader: &mut Loader, name: &str, width: usize, eps: f32) -> fthost_types::Result<Self> {
        let weight = loader.vector(&format!("{name}.weight"), width)?;
        let module = Some(loader.register_replaceable(name, ModuleKind::Norm { adds_one: false }, &[width]));
        Ok(Self { module, ..Self::with_weight(loader, weight, eps) })
    }

    /// Makes a norm from a weight that is loaded already.
    pub fn with_weight(loader: &Loader, weight: Buf, eps: f32) -> Self {
        let frozen = BoundNorm { weight, eps, output_dtype: loader.storage.activations, trained: None };
        Self { frozen, module: None }
    }

    /// Makes a norm for which a checkpoint has no weight.
    pub fn without_weight(loader: &mut Loader, width: usize, eps: f32) -> fthost_types::Result<Self> {
        let ones = loader.constant(&vec![1.0; width])?;
        Ok(Self::with_weight(loader, ones, eps))
    }

    /// Splits each token into `groups` equal parts, which are normalised separately.
    pub fn in_groups(self, groups: usize) -> Self {
        let weight = self.frozen.weight.with_cols(self.frozen.weight.cols() / groups);
        Self { frozen: BoundNorm { weight, ..self.frozen }, ..self }
    }

    /// Returns the norm with the weight that a pass computes with.
    pub fn bound(&self, params: &ParamBindings) -> BoundNorm {
        let Some(weight) = self.module.and_then(|module| params.replacements.weight(module)) else {
            return self.frozen;
        };
        let trained = weight.grad.zip(params.replacements.ones()).map(|(grad, ones)| WeightGrad { grad, ones });
        BoundNorm { weight: weight.value.with_cols(self.frozen.weight.cols()), trained, ..self.frozen }
    }
}

impl BoundNorm {
    pub fn is_trained(&self) -> bool {
        self.trained.is_some()
    }

    /// Describes the norm to the operation that applies it to each head of attention.
    pub fn of_head(&self) -> HeadNorm {
        HeadNorm { weight: self.weight, eps: self.eps }
    }

    /// Views `buf` with one row for each run of values that is normalised together.
    fn as_runs(&self, buf: Buf) -> Buf {
        buf.with_cols(self.weight.cols())
    }

    /// Pushes y.
    pub fn forward(&self, device: &mut Device, x: Buf) -> Result<Buf> {
        let y = device.push(x.shape(), self.output_dtype)?;
        self.forward_into(device, x, y)?;
        Ok(y)
    }

    /// Writes `y`.
    pub fn forward_into(&self, device: &mut Device, x: Buf, y: Buf) -> Result {
        device.rms_norm(self.as_runs(y), self.as_runs(x), self.weight, self.eps)
    }

    /// Completes the residual stream in `x.buf`, and pushes y. The norm must span whole tokens.
    pub fn forward_residual(&self, device: &mut Device, x: Residual) -> Result<Buf> {
        let Some(pending) = x.pending else { return self.forward(device, x.buf) };
        let y = device.push(x.buf.shape(), self.output_dtype)?;
        device.add_rms_norm(y, x.buf, pending, self.weight, self.eps)?;
        Ok(y)
    }

    /// Pushes the gradient for `x`. The norm must span whole tokens.
    pub fn backward(&self, device: &mut Device, x: Buf, dy: Buf) -> Result<Buf> {
        self.add_weight_grad(device, x, dy)?;
        let dx = device.push_like(x)?;
        device.rms_norm_backward(dx, dy, x, self.weight, self.eps, false)?;
        Ok(dx)
    }

    /// Turns the gradient for y into the gradient for `x`, in place.
    pub fn backward_in_place(&self, device: &mut Device, x: Buf, grad: Buf) -> Result {
        self.add_weight_grad(device, x, grad)?;
        let grad = self.as_runs(grad);
        device.rms_norm_backward(grad, grad, self.as_runs(x), self.weight, self.eps, false)
    }

    /// Adds the gradient for `x` to `dx`. The norm must span whole tokens.
    pub fn backward_adding(&self, device: &mut Device, x: Buf, dy: Buf, dx: Buf) -> Result {
        self.add_weight_grad(device, x, dy)?;
        device.rms_norm_backward(dx, dy, x, self.weight, self.eps, true)
    }

    /// Computes d_weight += Σ dy · x / √(mean(x²) + eps), over the tokens, if the weight is trained.
    pub fn add_weight_grad(&self, device: &mut Device, x: Buf, dy: Buf) -> Result {
        let Some(WeightGrad { grad, ones }) = self.trained else { return Ok(()) };
        // Each of these rows meets the whole weight once. It is a token, or one head of a token.
        let x = x.with_cols(grad.cols());
        let dy = dy.with_cols(grad.cols());
        let chunk_rows = (CHUNK_ELEMENTS / grad.cols()).clamp(1, ones.rows());
        for rows in chunk_ranges(0..x.rows(), chunk_rows) {
            device.scope(|device| {
                let products = device.push([rows.len(), grad.cols()], DType::F32)?;
                // A norm that has dy for its weight, with a row for each of its own, gives the products.
                let [out, x, weight] =
                    [products, x.slice(rows.clone()), dy.slice(rows.clone())].map(|buf| self.as_runs(buf));
                device.rms_norm(out, x, weight, self.eps)?;
                let ones = ones.slice(0..rows.len()).with_cols(rows.len());
                device.matmul(grad, 1.0, &[(ones.n(), products.n())], &[grad])
            })?;
        }
        Ok(())
    }
}
