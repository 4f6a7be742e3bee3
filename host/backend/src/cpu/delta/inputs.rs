//! Reads one token's q, k, v and gates for the gated delta rule.

use crate::cpu::math::{dot, exp, scale, sigmoid, softplus};
use crate::cpu::view::{Inputs, View};
use crate::delta::L2_NORM_EPS;
use crate::{DeltaRule, DeltaShape};

pub struct RuleInputs<'a> {
    pub shape: DeltaShape,
    pub q: View<'a>,
    pub k: View<'a>,
    pub v: View<'a>,
    b: View<'a>,
    a: View<'a>,
    dt_bias: View<'a>,
    a_log: View<'a>,
}

impl<'a> RuleInputs<'a> {
    pub fn new(inputs: &Inputs<'a>, rule: &DeltaRule) -> Self {
        let shape = rule.shape;
        let widths = [shape.key_width(), shape.key_width(), shape.value_width()];
        let [q, k, v] = rule.qkv.split_columns(widths).map(|buf| inputs.view(buf));
        let [b, a] = rule.gates.split_columns([shape.value_heads; 2]).map(|buf| inputs.view(buf));
        Self { shape, q, k, v, b, a, dt_bias: inputs.view(rule.dt_bias), a_log: inputs.view(rule.a_log) }
    }

    /// Fills `into` with one head of q, normalized. It returns the factor that normalized it.
    #[inline(always)]
    pub fn load_query(&self, token: usize, key_head: usize, into: &mut [f32]) -> f32 {
        load_normalized(&self.q, token, key_head, self.shape.query_length(), into)
    }

    /// Fills `into` with one head of k, normalized. It returns the factor that normalized it.
    #[inline(always)]
    pub fn load_key(&self, token: usize, key_head: usize, into: &mut [f32]) -> f32 {
        load_normalized(&self.k, token, key_head, 1.0, into)
    }

    #[inline(always)]
    pub fn load_value(&self, token: usize, head: usize, into: &mut [f32]) {
        self.v.load(token, head * self.shape.value_dim, into);
    }

    #[inline(always)]
    pub fn beta(&self, token: usize, head: usize) -> f32 {
        sigmoid(self.b.get(token, head))
    }

    /// Returns 1 - β, without the digits that the subtraction would lose.
    #[inline(always)]
    pub fn one_minus_beta(&self, token: usize, head: usize) -> f32 {
        sigmoid(-self.b.get(token, head))
    }

    /// Returns α.
    #[inline(always)]
    pub fn decay(&self, token: usize, head: usize) -> f32 {
        exp(self.rate(head) * softplus(self.biased_a(token, head)))
    }

    /// Returns the derivative of log α by a.
    #[inline(always)]
    pub fn log_decay_slope(&self, token: usize, head: usize) -> f32 {
        self.rate(head) * sigmoid(self.biased_a(token, head))
    }

    #[inline(always)]
    fn rate(&self, head: usize) -> f32 {
        -exp(self.a_log.get(0, head))
    }

    #[inline(always)]
    fn biased_a(&self, token: usize, head: usize) -> f32 {
        self.a.get(token, head) + self.dt_bias.get(0, head)
    }
}

#[inline(always)]
fn load_normalized(from: &View, token: usize, head: usize, length: f32, into: &mut [f32]) -> f32 {
    from.load(token, head * into.len(), into);
    let factor = length / (dot(into, into) + L2_NORM_EPS).sqrt();
    scale(into, factor);
    factor
}
