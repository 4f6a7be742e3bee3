//! Launches the kernels of the short causal convolution.

use super::Cuda;
use super::gpu::{Tensor, arguments};
use crate::{Buf, Conv, Result};

/// `conv.cu` declares the same layout.
#[repr(C)]
struct ConvArgs {
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    positions: u64,
    taps: u64,
    silu: u32,
}

impl Cuda {
    fn conv_args(&self, op: &Conv) -> ConvArgs {
        ConvArgs {
            x: self.gpu.tensor(op.x),
            weight: self.gpu.tensor(op.weight),
            bias: self.tensor_or_null(op.bias),
            positions: self.gpu.address(op.positions),
            taps: op.weight.rows as u64,
            silu: op.silu.into(),
        }
    }

    pub(super) fn launch_conv(&mut self, op: &Conv, out: Buf) -> Result {
        self.launch_elementwise("conv", out.shape(), arguments![self.conv_args(op), self.gpu.tensor(out)])
    }

    pub(super) fn launch_conv_backward(&mut self, op: &Conv, d_out: Buf, dx: Buf) -> Result {
        let shape = dx.shape();
        let args = self.conv_args(op);
        let [grad, dx] = self.tensors([d_out, dx]);
        if op.silu {
            self.launch_elementwise("conv_sums_backward", shape, arguments![args, grad])?;
        }
        self.launch_elementwise("conv_backward", shape, arguments![args, grad, dx])
    }
}
