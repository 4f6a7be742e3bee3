//! The experts of Gemma 4, which run beside a layer's dense MLP. Each of the two branches has its own norms.

use fthost_backend::{Buf, Device, Result};

use super::experts::{RoutedActivations, RoutedExperts, RoutedExpertsSpec, RoutedInputs};
use super::linear::LinearContext;
use super::norm::{NormSpec, RmsNorm};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GemmaExpertsSpec {
    pub routed: RoutedExpertsSpec,
    pub eps: f32,
}

/// sum = mlp_norm(the MLP's output) + output_norm(routed(input_norm(x))), where x is the residual stream.
/// The router reads router_norm(x) / √hidden.
pub(super) struct GemmaExperts {
    router_norm: RmsNorm,
    router_scale: f32,
    input_norm: RmsNorm,
    routed: RoutedExperts,
    output_norm: RmsNorm,
    mlp_norm: RmsNorm,
}

/// What the backward of one chunk needs from its forward.
#[derive(Clone, Copy)]
pub(super) struct GemmaExpertsActivations {
    routed: RoutedActivations,
    routed_output: Buf, // [tokens, hidden]
}

impl GemmaExperts {
    pub fn load(
        loader: &mut Loader,
        spec: GemmaExpertsSpec,
        layer: &str,
        hidden_size: usize,
    ) -> fthost_types::Result<Self> {
        let load_norm = |loader: &mut Loader, name| NormSpec::new(name, spec.eps).load_in(loader, layer, hidden_size);
        // The router's own norm has no weight, and the vector that follows it serves as one.
        let router_weight = loader.vector(&format!("{layer}.router.scale"), hidden_size)?;
        Ok(Self {
            router_norm: RmsNorm::with_weight(loader, router_weight, spec.eps),
            router_scale: (hidden_size as f32).powf(-0.5),
            input_norm: load_norm(loader, "pre_feedforward_layernorm_2")?,
            routed: RoutedExperts::load(loader, &spec.routed, layer, hidden_size)?,
            output_norm: load_norm(loader, "post_feedforward_layernorm_2")?,
            mlp_norm: load_norm(loader, "post_feedforward_layernorm_1")?,
        })
    }

    /// Pushes the activations for the tokens of `mlp_output`.
    pub fn push_activations(&self, device: &mut Device, mlp_output: Buf) -> Result<GemmaExpertsActivations> {
        Ok(GemmaExpertsActivations {
            routed: self.routed.push_activations(device, mlp_output.rows())?,
            routed_output: device.push_like(mlp_output)?,
        })
    }

    fn push_inputs(&self, device: &mut Device, context: LinearContext, x: Buf) -> Result<RoutedInputs> {
        let router = self.router_norm.bound(context.params).forward(device, x)?;
        device.scale(router, self.router_scale)?;
        Ok(RoutedInputs { router, experts: self.input_norm.bound(context.params).forward(device, x)? })
    }

    /// Fills `activations`.
    pub fn forward(
        &self,
        device: &mut Device,
        context: LinearContext,
        x: Buf,
        activations: GemmaExpertsActivations,
    ) -> Result {
        device.scope(|device| {
            let inputs = self.push_inputs(device, context, x)?;
            self.routed.forward(device, inputs, context, activations.routed_output, Some(activations.routed))
        })
    }

    /// Pushes the sum of the two branches.
    pub fn push_sum(
        &self,
        device: &mut Device,
        context: LinearContext,
        activations: GemmaExpertsActivations,
        mlp_output: Buf,
    ) -> Result<Buf> {
        let sum = self.mlp_norm.bound(context.params).forward(device, mlp_output)?;
        device.scope(|device| {
            let of_experts = self.output_norm.bound(context.params).forward(device, activations.routed_output)?;
            device.add(sum, of_experts)
        })?;
        Ok(sum)
    }

    /// Reads the gradient for the sum from `d_sum`, and adds the experts' share to `dx`. It overwrites `activations`.
    pub fn backward(
        &self,
        device: &mut Device,
        context: LinearContext,
        x: Buf,
        activations: GemmaExpertsActivations,
        d_sum: Buf,
        dx: Buf,
    ) -> Result {
        device.scope(|device| {
            let d_routed = self.output_norm.bound(context.params).backward(device, activations.routed_output, d_sum)?;
            let inputs = self.push_inputs(device, context, x)?;
            let grads = self.routed.backward(device, inputs, context, d_routed, Some(activations.routed))?;
            device.scale(grads.router, self.router_scale)?;
            self.router_norm.bound(context.params).backward_adding(device, x, grads.router, dx)?;
            self.input_norm.bound(context.params).backward_adding(device, x, grads.experts, dx)
        })
    }

    /// Turns `grad` from the gradient for the sum into that for `mlp_output`.
    pub fn mlp_norm_backward(&self, device: &mut Device, context: LinearContext, mlp_output: Buf, grad: Buf) -> Result {
        self.mlp_norm.bound(context.params).backward_in_place(device, mlp_output, grad)
    }
}
