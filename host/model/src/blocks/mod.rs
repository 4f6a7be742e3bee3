//! The building blocks of a model other than its mixers, each with its forward and its backward side by side.
//!
//! A backward takes the same input as its forward, and recomputes whatever is cheap. A block on the residual stream
//! gets that stream's gradient in `dx`, and adds its own share to it. To "push" is to allocate on the device's stack.

mod head;
mod linear;
mod mlp;
mod norm;
mod pass;
mod projections;
mod rope;

pub(crate) use head::{Head, HeadSpec};
pub(crate) use linear::{InputGrad, Linear, LinearContext};
pub(crate) use mlp::{Mlp, MlpActivations, MlpNames, MlpSpec};
pub(crate) use norm::{NormSpec, RmsNorm};
pub(crate) use pass::Pass;
pub(crate) use projections::Projections;
pub(crate) use rope::{Rope, RopeSpec, RopeTables};
