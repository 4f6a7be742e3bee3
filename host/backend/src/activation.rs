//! The activation of a gated linear unit (GLU).

/// √(2/π), and the factor of x³, in the tanh approximation of GELU.
pub(crate) const GELU_COEFFICIENTS: [f32; 2] = [0.797_884_6, 0.044_715];
/// The factor inside the sigmoid of [`Activation::ClampedSwiglu`].
pub(crate) const CLAMPED_SWIGLU_SLOPE: f32 = 1.702;
/// The limit of both inputs of [`Activation::ClampedSwiglu`].
pub const CLAMPED_SWIGLU_LIMIT: f32 = 7.0;

/// How [`Backend::glu`](crate::Backend::glu) combines `gate` and `up`. `glu.cu` numbers the cases in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// silu(gate) · up, which is SwiGLU.
    Silu,
    /// gelu(gate) · up, with the tanh approximation of GELU.
    GeluTanh,
    /// sigmoid(gate) · up.
    Sigmoid,
    /// gate · up.
    Identity,
    /// gpt-oss's g · sigmoid(1.702 · g) · (u + 1), where g is `gate` capped above at 7, and u is `up` clamped to ±7.
    ClampedSwiglu,
}
