//! The gated linear units: an activation of `gate`, times `up`.

use super::elementwise::{Outputs, map_pieces};
use super::math::sigmoid;
use super::pool::ThreadPool;
use super::view::{View, ViewMut};
use crate::Activation;
use crate::activation::{CLAMPED_SWIGLU_LIMIT, CLAMPED_SWIGLU_SLOPE, GELU_COEFFICIENTS};

/// One element of a unit. Every activation has the form out = factor · share · up, where `share` is a sigmoid or 1.
struct Unit {
    factor: f32,
    share: f32,
    up: f32,
    /// The derivative of factor · share for the gate, divided by `share`.
    gate_slope: f32,
    /// The derivative of `up` here for the input `up`.
    up_slope: f32,
}

impl Unit {
    #[inline(always)]
    fn new(activation: Activation, gate: f32, up: f32) -> Self {
        match activation {
            Activation::Silu => Self::times_sigmoid(gate, gate, 1.0, up),
            Activation::GeluTanh => {
                // (1 + tanh(x)) / 2 is sigmoid(2x).
                let [outer, cubic] = GELU_COEFFICIENTS;
                let square = cubic * gate * gate;
                Self::times_sigmoid(gate, 2.0 * outer * gate * (1.0 + square), 2.0 * outer * (1.0 + 3.0 * square), up)
            }
            Activation::Sigmoid => {
                let share = sigmoid(gate);
                Self { factor: 1.0, share, up, gate_slope: 1.0 - share, up_slope: 1.0 }
            }
            Activation::Identity => Self { factor: gate, share: 1.0, up, gate_slope: 1.0, up_slope: 1.0 },
            Activation::ClampedSwiglu => {
                let is_capped = gate > CLAMPED_SWIGLU_LIMIT;
                let capped = if is_capped { CLAMPED_SWIGLU_LIMIT } else { gate };
                let shifted_up = up.clamp(-CLAMPED_SWIGLU_LIMIT, CLAMPED_SWIGLU_LIMIT) + 1.0;
                let unit = Self::times_sigmoid(capped, CLAMPED_SWIGLU_SLOPE * capped, CLAMPED_SWIGLU_SLOPE, shifted_up);
                Self {
                    gate_slope: if is_capped { 0.0 } else { unit.gate_slope },
                    up_slope: if up.abs() > CLAMPED_SWIGLU_LIMIT { 0.0 } else { 1.0 },
                    ..unit
                }
            }
        }
    }

    /// Makes gate · sigmoid(logit) · up, where `logit_slope` is the derivative of `logit` for the gate.
    #[inline(always)]
    fn times_sigmoid(gate: f32, logit: f32, logit_slope: f32, up: f32) -> Self {
        let share = sigmoid(logit);
        Self { factor: gate, share, up, gate_slope: 1.0 + gate * logit_slope * (1.0 - share), up_slope: 1.0 }
    }

    #[inline(always)]
    fn output(&self) -> f32 {
        self.factor * (self.share * self.up)
    }
}

/// Calls `run` with the activation as a constant, so that the compiler writes a vectorized loop for each.
#[inline(always)]
fn with_constant(activation: Activation, mut run: impl FnMut(Activation)) {
    match activation {
        Activation::Silu => run(Activation::Silu),
        Activation::GeluTanh => run(Activation::GeluTanh),
        Activation::Sigmoid => run(Activation::Sigmoid),
        Activation::Identity => run(Activation::Identity),
        Activation::ClampedSwiglu => run(Activation::ClampedSwiglu),
    }
}

pub fn forward(pool: ThreadPool, out: ViewMut, gate: View, up: View, activation: Activation) {
    map_pieces(
        pool,
        [out],
        Outputs::Overwrite,
        [gate, up],
        #[inline(always)]
        |[out], [gate, up]| {
            with_constant(
                activation,
                #[inline(always)]
                |activation| {
                    for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
                        *out = Unit::new(activation, *gate, *up).output();
                    }
                },
            );
        },
    );
}

/// Replaces `gate` and `up` with their gradients, and `d_out` with the forward's output.
pub fn backward(pool: ThreadPool, gate: ViewMut, up: ViewMut, d_out: ViewMut, activation: Activation) {
    map_pieces(
        pool,
        [gate, up, d_out],
        Outputs::Update,
        [],
        #[inline(always)]
        |[gate, up, d_out], []| {
            with_constant(
                activation,
                #[inline(always)]
                |activation| {
                    for ((gate, up), d_out) in gate.iter_mut().zip(up.iter_mut()).zip(d_out.iter_mut()) {
                        let unit = Unit::new(activation, *gate, *up);
                        *gate = *d_out * unit.up * unit.share * unit.gate_slope;
                        *up = *d_out * unit.factor * unit.share * unit.up_slope;
                        *d_out = unit.output();
                    }
                },
            );
        },
    );
}
