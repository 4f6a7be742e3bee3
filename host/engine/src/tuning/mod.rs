//! Tuning methods. Each decides which tensors are trained, and how the model computes with them.

mod linear_init;
mod lora;
mod trained_modules;
mod value_head;

use fthost_backend::{Buf, Device};
use fthost_model::{Model, ParamBindings, TensorFiles};

pub use self::lora::{Lora, LoraInit};
pub use self::value_head::{ValueHeadInit, ValueHeadSpec};
use crate::params::{ParamSpec, Params};

pub trait TuningMethod {
    /// Declares the trained tensors. [`Params`] numbers them in this order.
    fn param_specs(&self) -> Vec<ParamSpec>;

    /// Returns the value head, if a reward model is trained. The engine puts its tensors after the declared ones.
    fn value_head(&self) -> Option<&ValueHeadSpec>;

    /// Returns the saved tensors that training starts from, if there are any.
    fn saved_values(&self) -> Option<&TensorFiles>;

    /// Writes the first values into `params`, which are all zero. The engine calls this only if there are no saved
    /// values. The first values must leave the base model's outputs as they are.
    fn initialize(&self, device: &mut Device, model: &Model, params: &Params) -> fthost_backend::Result;

    /// Pushes what the model's blocks need in order to compute with the trained tensors as they are now. `values` is a
    /// flat buffer like `params.values`.
    fn bind(
        &self,
        device: &mut Device,
        model: &Model,
        params: &Params,
        values: Buf,
    ) -> fthost_backend::Result<ParamBindings>;
}
