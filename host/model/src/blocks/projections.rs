//! Several linear projections of one input, such as q, k and v.

use fthost_backend::{Buf, DType, Device, Result};

use super::linear::{InputGrad, Linear, LinearContext};
use crate::loader::Loader;

/// `N` projections of one input, with a matrix for each or one fused matrix for all.
pub(crate) struct Projections<const N: usize> {
    linears: Vec<Linear>,
    widths: [usize; N],
    pub output_dtype: DType,
}

impl<const N: usize> Projections<N> {
    /// `names` has a name for each of the `widths`, or the one name of a fused matrix.
    pub fn load(
        loader: &mut Loader,
        layer: &str,
        names: &[&str],
        input_width: usize,
        widths: [usize; N],
        has_bias: bool,
    ) -> fthost_types::Result<Self> {
        let mut linears = Vec::new();
        for (name, widths) in names.iter().zip(widths.chunks(N / names.len())) {
            let shape = [widths.iter().sum(), input_width];
            linears.push(Linear::load(loader, format!("{layer}.{name}"), shape, has_bias)?);
        }
        Ok(Self { linears, widths, output_dtype: loader.storage.activations })
    }

    /// Pushes a buffer for each projection's output, or for its gradient.
    pub fn push_outputs(&self, device: &mut Device, tokens: usize) -> Result<[Buf; N]> {
        let mut outputs = Vec::new();
        for width in self.widths {
            outputs.push(device.push([tokens, width], self.output_dtype)?);
        }
        Ok(std::array::from_fn(|index| outputs[index]))
    }

    /// Pairs each matrix with the outputs that it writes.
    fn with_outputs<'a>(&'a self, outputs: &'a [Buf; N]) -> impl Iterator<Item = (&'a Linear, &'a [Buf])> {
        self.linears.iter().zip(outputs.chunks(N / self.linears.len()))
    }

    pub fn forward(&self, device: &mut Device, x: Buf, context: LinearContext, ys: [Buf; N]) -> Result {
        for (linear, ys) in self.with_outputs(&ys) {
            linear.forward(device, x, context, ys, None)?;
        }
        Ok(())
    }

    /// Writes the gradient for `x` to `dx`, if there is one.
    pub fn backward(
        &self,
        device: &mut Device,
        x: Buf,
        context: LinearContext,
        dys: [Buf; N],
        dx: Option<Buf>,
    ) -> Result {
        for (index, (linear, dys)) in self.with_outputs(&dys).enumerate() {
            let dx = match dx {
                None => InputGrad::Skip,
                Some(dx) if index == 0 => InputGrad::WriteTo(dx),
                Some(dx) => InputGrad::AddTo(dx),
            };
            linear.backward(device, x, context, dys, dx)?;
        }
        Ok(())
    }
}
