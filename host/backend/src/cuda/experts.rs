//! The operations of mixtures of experts.

use super::Cuda;
use crate::{Buf, Error, ExpertOps, ExpertOrder, GroupedMatmul, GroupedWeightGrad, Result, Routing};

fn unavailable() -> Result {
    Err(Error::Unavailable("mixtures of experts have no CUDA kernels".to_owned()))
}

impl ExpertOps for Cuda {
    fn route(&mut self, _: &Routing, _: Buf) -> Result {
        unavailable()
    }
    fn route_backward(&mut self, _: &Routing, _: Buf, _: Buf) -> Result {
        unavailable()
    }
    fn sort_by_expert(&mut self, _: Buf, _: ExpertOrder) -> Result {
        unavailable()
    }
    fn grouped_matmul(&mut self, _: &GroupedMatmul, _: Buf) -> Result {
        unavailable()
    }
    fn grouped_weight_grad(&mut self, _: &GroupedWeightGrad, _: Buf) -> Result {
        unavailable()
    }
    fn combine(&mut self, _: Buf, _: Buf, _: Buf, _: Option<Buf>, _: bool) -> Result {
        unavailable()
    }
    fn weigh_backward(&mut self, _: Buf, _: Buf, _: Buf, _: Buf, _: Buf) -> Result {
        unavailable()
    }
    fn gate_rows(&mut self, _: Buf, _: Buf, _: Buf, _: bool) -> Result {
        unavailable()
    }
    fn gate_rows_backward(&mut self, _: Buf, _: Buf, _: Buf) -> Result {
        unavailable()
    }
    fn transpose(&mut self, _: Buf, _: Buf, _: bool) -> Result {
        unavailable()
    }
}
