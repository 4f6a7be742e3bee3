use fthost_backend::{Buf, DType, Device, Result};

use super::{Grad, Linear, LinearContext};
use crate::loader::Loader;

/// `N` linear maps of one input: a matrix for each, or one fused matrix for all.
pub(crate) struct Projections<const N: usize> {
    linears: Vec<Linear>,
    widths: [usize; N],
    activations: DType,
}

impl<const N: usize> Projections<N> {
    /// There is a name for each width, or one for all.
    pub fn load(
        loader: &mut Loader,
        layer: &str,
        names: &[&str],
        (widths, inputs): ([usize; N], usize),
        bias: bool,
    ) -> fthost_types::Result<Self> {
        let load = |(name, widths): (&&str, &[usize])| {
            Linear::load(loader, format!("{layer}.{name}"), [widths.iter().sum(), inputs], bias)
        };
        let linears =
            names.iter().zip(widths.chunks(N / names.len())).map(load).collect::<fthost_types::Result<_>>()?;
        Ok(Self { linears, widths, activations: loader.storage.activations })
    }

    pub fn push_output(&self, device: &mut Device, index: usize, tokens: usize) -> Result<Buf> {
        device.push([tokens, self.widths[index]], self.activations)
    }

    /// Room for the results of so many tokens, or for their gradients.
    pub fn push_outputs(&self, device: &mut Device, tokens: usize) -> Result<[Buf; N]> {
        let bufs = (0..N).map(|index| self.push_output(device, index, tokens));
        bufs.collect::<Result<Vec<_>>>().map(|bufs| std::array::from_fn(|index| bufs[index]))
    }

    fn each<'a>(&'a self, outputs: &'a [Buf; N]) -> impl Iterator<Item = (&'a Linear, &'a [Buf])> {
        self.linears.iter().zip(outputs.chunks(N / self.linears.len()))
    }

    pub fn forward(&self, device: &mut Device, x: Buf, context: LinearContext, ys: [Buf; N]) -> Result {
        self.each(&ys).try_for_each(|(linear, ys)| linear.forward(device, x, context, ys, None))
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
        self.each(&dys).enumerate().try_for_each(|(index, (linear, dys))| {
            let dx = dx.map_or(Grad::Unwanted, if index == 0 { Grad::WriteTo } else { Grad::AddTo });
            linear.backward(device, x, context, dys, dx)
        })
    }
}
