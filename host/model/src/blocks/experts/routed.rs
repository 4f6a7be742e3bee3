//! A router and its experts, without any norm or residual sum.
//!
//! Each token is copied once for each of its `top_k` experts, and these rows are sorted by expert. So no buffer's size
//! depends on the routing, no token is dropped, and the host never learns which experts were chosen.

use fthost_backend::{Activation, Buf, DType, Device, ExpertOrder, Result, Routing};

use super::projection::Projection;
use crate::blocks::linear::{KeptLow, Linear, LinearContext};
use crate::expert_weights::{ExpertLayout, ExpertWeights, StoredExperts};
use crate::loader::Loader;

#[derive(Clone, Copy, Debug)]
pub(crate) struct RoutedExpertsSpec {
    pub experts: usize,
    /// The number of experts that each token passes through.
    pub top_k: usize,
    pub intermediate_size: usize,
    pub activation: Activation,
    /// Whether the probabilities of a token's chosen experts are divided by their sum.
    pub renormalize: bool,
    /// Whether the router and the experts have biases.
    pub bias: bool,
    /// The layout in which the family is published. The weight files may have another.
    pub layout: ExpertLayout,
    pub router: RouterSpec,
    /// The name of the experts' module, relative to the layer.
    pub name: &'static str,
}

/// The names in a router are relative to its layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RouterSpec {
    pub name: &'static str,
    /// Whether transformers has a linear module there. Only then may the router take LoRA.
    pub is_linear: bool,
    /// The name of a tensor that multiplies each expert's routing weight.
    pub expert_scales: Option<&'static str>,
}

/// y = Σ weight\[e\] · down\[e\](glu(gate\[e\](h), up\[e\](h))), over the experts e that the router picks for a token.
pub(crate) struct RoutedExperts {
    spec: RoutedExpertsSpec,
    /// The router is never quantized, since a small error in a logit can pick another expert.
    router: Linear, // [experts, hidden]
    expert_scales: Option<Buf>, // [1, experts]
    weights: ExpertWeights,
    dtype: DType,
}

/// The two inputs, which may be one buffer, or their gradients.
#[derive(Clone, Copy)]
pub(crate) struct RoutedInputs {
    pub router: Buf,  // [tokens, hidden]
    pub experts: Buf, // [tokens, hidden]
}

/// What the backward would otherwise have to recompute. The rows are sorted, so it cannot be sliced by token.
#[derive(Clone, Copy)]
pub(crate) struct RoutedActivations {
    routing: Routing,
    routing_weights: Buf, // [tokens, top_k]
    order: ExpertOrder,
    /// gate(h) and up(h), side by side.
    gate_up: Buf, // [tokens · top_k, 2 · intermediate]
}

impl RoutedActivations {
    fn gate_and_up(self) -> [Buf; 2] {
        self.gate_up.split_columns([self.gate_up.cols() / 2; 2])
    }

    /// Pushes a copy of each row of `by_token` for each of the token's experts, in sorted order.
    fn push_sorted(self, device: &mut Device, by_token: Buf) -> Result<Buf> {
        let sorted = device.push([self.gate_up.rows(), by_token.cols()], self.gate_up.dtype())?;
        device.gather(sorted, by_token, self.order.tokens)?;
        Ok(sorted)
    }
}

impl RoutedExperts {
    pub fn load(
        loader: &mut Loader,
        spec: &RoutedExpertsSpec,
        layer: &str,
        hidden_size: usize,
    ) -> fthost_types::Result<Self> {
        let RoutedExpertsSpec { experts, intermediate_size, bias, layout, .. } = *spec;
        let router_name = format!("{layer}.{}", spec.router.name);
        let mut router = Linear::load_unquantized(loader, &router_name, [experts, hidden_size], bias)?;
        if spec.router.is_linear {
            router = router.taking_lora(loader, router_name);
        }
        let scales_name = spec.router.expert_scales.map(|name| format!("{layer}.{name}"));
        let expert_scales = scales_name.map(|name| loader.vector(&name, experts)).transpose()?;
        let module = &format!("{layer}.{}", spec.name);
        let weights = StoredExperts { module, layout, experts, hidden_size, intermediate_size, bias }.load(loader)?;
        Ok(Self { spec: *spec, router, expert_scales, weights, dtype: loader.storage.activations })
    }

    pub fn push_activations(&self, device: &mut Device, tokens: usize) -> Result<RoutedActivations> {
        let RoutedExpertsSpec { experts, top_k, intermediate_size, renormalize, .. } = self.spec;
        Ok(RoutedActivations {
            routing: Routing {
                logits: device.push([tokens, experts], DType::F32)?,
                renormalize,
                expert_scales: self.expert_scales,
                ids: device.push([tokens, top_k], DType::U32)?,
            },
            routing_weights: device.push([tokens, top_k], DType::F32)?,
            order: ExpertOrder {
                offsets: device.push([experts + 1, 1], DType::U32)?,
                tokens: device.push([tokens * top_k, 1], DType::U32)?,
                rows: device.push([tokens, top_k], DType::U32)?,
            },
            gate_up: device.push([tokens * top_k, 2 * intermediate_size], self.dtype)?,
        })
    }

    /// Routes the tokens and projects them. It fills `keep`, or new activations if that is not given.
    fn project(
        &self,
        device: &mut Device,
        inputs: RoutedInputs,
        context: LinearContext,
        keep: Option<RoutedActivations>,
    ) -> Result<RoutedActivations> {
        let activations = match keep {
            Some(keep) => keep,
            None => self.push_activations(device, inputs.experts.rows())?,
        };
        let RoutedActivations { routing, routing_weights, order, gate_up } = activations;
        self.router.forward(device, inputs.router, context, &[routing.logits], KeptLow::NONE)?;
        device.route(&routing, routing_weights)?;
        device.sort_by_expert(routing.ids, order)?;
        device.scope(|device| {
            let sorted = activations.push_sorted(device, inputs.experts)?;
            Projection::new(self.weights.gate_up, context, order.offsets).forward(device, sorted, gate_up)
        })?;
        Ok(activations)
    }

    /// Pushes the input of the down projection.
    fn push_gated(&self, device: &mut Device, activations: RoutedActivations) -> Result<Buf> {
        let [gate, up] = activations.gate_and_up();
        let gated = device.push_like(gate)?;
        device.glu(gated, gate, up, self.spec.activation)?;
        Ok(gated)
    }

    /// Writes `y`. It also fills `keep` for the backward, if that is given.
    pub fn forward(
        &self,
        device: &mut Device,
        inputs: RoutedInputs,
        context: LinearContext,
        y: Buf,
        keep: Option<RoutedActivations>,
    ) -> Result {
        device.scope(|device| {
            let activations = self.project(device, inputs, context, keep)?;
            let RoutedActivations { routing_weights, order, .. } = activations;
            let gated = self.push_gated(device, activations)?;
            let outputs = device.push([gated.rows(), y.cols()], self.dtype)?;
            Projection::new(self.weights.down, context, order.offsets).forward(device, gated, outputs)?;
            device.combine(y, outputs, order.rows, Some(routing_weights), false)
        })
    }

    /// Pushes the gradients for both inputs, and adds to those of the trained weights. It overwrites `kept`, and
    /// recomputes the activations if there are none.
    pub fn backward(
        &self,
        device: &mut Device,
        inputs: RoutedInputs,
        context: LinearContext,
        dy: Buf,
        kept: Option<RoutedActivations>,
    ) -> Result<RoutedInputs> {
        let grads =
            RoutedInputs { router: device.push_like(inputs.router)?, experts: device.push_like(inputs.experts)? };
        device.scope(|device| {
            let activations = match kept {
                Some(kept) => kept,
                None => self.project(device, inputs, context, None)?,
            };
            let d_routing_weights = device.push_like(activations.routing_weights)?;
            device.scope(|device| self.down_backward(device, activations, context, dy, d_routing_weights))?;
            device
                .scope(|device| self.gate_up_backward(device, activations, context, inputs.experts, grads.experts))?;

            let d_logits = device.push_like(activations.routing.logits)?;
            device.route_backward(&activations.routing, d_routing_weights, d_logits)?;
            self.router.backward(device, inputs.router, context, &[d_logits], KeptLow::NONE, Some(grads.router))
        })?;
        Ok(grads)
    }

    /// Writes the gradient for the routing weights, and replaces gate and up with their gradients.
    ///
    /// A routing weight's gradient is dy · output, where output = gated·Wᵀ + bias. That is the same as
    /// (dy·W) · gated + dy · bias, and the backward needs dy·W anyway. So the experts' outputs are neither kept nor
    /// recomputed.
    fn down_backward(
        &self,
        device: &mut Device,
        activations: RoutedActivations,
        context: LinearContext,
        dy: Buf,
        d_routing_weights: Buf,
    ) -> Result {
        let RoutedActivations { routing_weights, order, .. } = activations;
        let down = Projection::new(self.weights.down, context, order.offsets);
        let sorted_dy = activations.push_sorted(device, dy)?;
        let gated = self.push_gated(device, activations)?;
        let d_gated = device.push_like(gated)?;
        let lora_grads = down.input_grad(device, sorted_dy, d_gated)?;
        device.weigh_backward(d_gated, gated, order.rows, routing_weights, d_routing_weights)?;
        if let Some(bias_dots) = down.push_bias_dots(device, sorted_dy)? {
            device.combine(d_routing_weights.with_cols(1), bias_dots, order.rows.with_cols(1), None, true)?;
        }
        if let Some(lora_grads) = lora_grads {
            // LoRA's gradients are linear in both `sorted_dy` and `gated`, so the routing weights may go on the latter.
            let unused_dots = device.push_like(d_routing_weights)?;
            device.weigh_backward(gated, d_gated, order.rows, routing_weights, unused_dots)?;
            lora_grads.accumulate(device, gated)?;
        }
        let [gate, up] = activations.gate_and_up();
        device.glu_backward(gate, up, d_gated, self.spec.activation)
    }

    /// Writes `dh` from the gradients that [`Self::down_backward`] has left in place of gate and up.
    fn gate_up_backward(
        &self,
        device: &mut Device,
        activations: RoutedActivations,
        context: LinearContext,
        h: Buf,
        dh: Buf,
    ) -> Result {
        let RoutedActivations { order, gate_up: d_gate_up, .. } = activations;
        let sorted = device.push([d_gate_up.rows(), h.cols()], self.dtype)?;
        let gate_up = Projection::new(self.weights.gate_up, context, order.offsets);
        let lora_grads = gate_up.input_grad(device, d_gate_up, sorted)?;
        device.combine(dh, sorted, order.rows, None, false)?;
        let Some(lora_grads) = lora_grads else { return Ok(()) };
        // The buffer is free again, and now takes the projection's input.
        device.gather(sorted, h, order.tokens)?;
        lora_grads.accumulate(device, sorted)
    }
}
