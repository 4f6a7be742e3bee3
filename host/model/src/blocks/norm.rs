//! RMSNorm.

use fthost_backend::{Buf, DType, Device, HeadNorm, Result};

use super::residual::Residual;
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct NormSpec {
    /// The module's name. For a norm in a layer, it is relative to that layer.
    pub name: &'static str,
    pub eps: f32,
    /// Whether the norm multiplies by 1 + weight, as Gemma 3's and Qwen3.5's do.
    pub adds_one: bool,
}

/// y = x / √(mean(x²) + eps) · weight, over each run of `weight`'s width: a token or a group.
#[derive(Clone, Copy)]
pub(crate) struct RmsNorm {
    weight: Buf, // [groups, width]
    eps: f32,
    output_dtype: DType,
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
        Ok(RmsNorm::with_weight(loader, weight, self.eps))
    }
}

impl RmsNorm {
    pub fn load(loader: &mut Loader, name: &str, width: usize, eps: f32) -> fthost_types::Result<Self> {
        let weight = loader.vector(&format!("{name}.weight"), width)?;
        Ok(Self::with_weight(loader, weight, eps))
    }

    /// Makes a norm from a weight that is loaded already.
    pub fn with_weight(loader: &Loader, weight: Buf, eps: f32) -> Self {
        Self { weight, eps, output_dtype: loader.storage.activations }
    }

    /// Makes a norm for which a checkpoint has no weight.
    pub fn without_weight(loader: &mut Loader, width: usize, eps: f32) -> fthost_types::Result<Self> {
        let ones = loader.constant(&vec![1.0; width])?;
        Ok(Self::with_weight(loader, ones, eps))
    }

    /// Splits each token into `groups` equal parts, which are normalised separately.
    pub fn in_groups(self, groups: usize) -> Self {
        Self { weight: self.weight.with_cols(self.weight.cols() / groups), ..self }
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
        let dx = device.push_like(x)?;
        device.rms_norm_backward(dx, dy, x, self.weight, self.eps, false)?;
        Ok(dx)
    }

    /// Turns the gradient for y into the gradient for `x`, in place.
    pub fn backward_in_place(&self, device: &mut Device, x: Buf, grad: Buf) -> Result {
        let grad = self.as_runs(grad);
        device.rms_norm_backward(grad, grad, self.as_runs(x), self.weight, self.eps, false)
    }

    /// Adds the gradient for `x` to `dx`. The norm must span whole tokens.
    pub fn backward_adding(&self, device: &mut Device, x: Buf, dy: Buf, dx: Buf) -> Result {
        device.rms_norm_backward(dx, dy, x, self.weight, self.eps, true)
    }
}
