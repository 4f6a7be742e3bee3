// The gated linear units: an activation of `gate`, times `up`. Each thread takes eight neighbouring values of one row.
#include "tensor.cuh"

// `Activation` in src/activation.rs has the same cases in the same order, and defines them.
enum Activation : u32 { SILU, GELU_TANH, SIGMOID, IDENTITY, CLAMPED_SWIGLU };

// One element of a unit. Every activation has the form out = factor · share · up, where `share` is a sigmoid or 1.
struct Unit {
  float factor, share, up;
  // The derivative of factor · share for the gate, divided by `share`.
  float gate_slope;
  // The derivative of `up` here for the input `up`.
  float up_slope;

  __device__ Unit(Activation activation, float gate, float plain_up) : factor(gate), up(plain_up), up_slope(1.0f) {
    constexpr float GELU_OUTER = 0.7978846f, GELU_CUBIC = 0.044715f, CLAMPED_SLOPE = 1.702f, CLAMPED_LIMIT = 7.0f;
    // The share is sigmoid(logit), and `logit_slope` is the logit's derivative for the gate.
    float logit = gate, logit_slope = 1.0f;
    bool is_capped = activation == CLAMPED_SWIGLU && gate > CLAMPED_LIMIT;
    if (activation == GELU_TANH) {
      // (1 + tanh(x)) / 2 is sigmoid(2x).
      float square = GELU_CUBIC * gate * gate;
      logit = 2.0f * GELU_OUTER * gate * (1.0f + square);
      logit_slope = 2.0f * GELU_OUTER * (1.0f + 3.0f * square);
    } else if (activation == CLAMPED_SWIGLU) {
      factor = is_capped ? CLAMPED_LIMIT : gate;
      logit = CLAMPED_SLOPE * factor;
      logit_slope = CLAMPED_SLOPE;
      up = clamped(plain_up, {-CLAMPED_LIMIT, CLAMPED_LIMIT}) + 1.0f;
      up_slope = plain_up < -CLAMPED_LIMIT || plain_up > CLAMPED_LIMIT ? 0.0f : 1.0f;
    }
    share = activation == IDENTITY ? 1.0f : sigmoid(logit);
    gate_slope = is_capped ? 0.0f : 1.0f + factor * logit_slope * (1.0f - share);
    if (activation == SIGMOID) {
      factor = 1.0f;
      gate_slope = 1.0f - share;
    }
  }

  __device__ float output() const { return factor * (share * up); }
};

extern "C" __global__ void glu(Shape shape, Tensor out, Tensor gate, Tensor up, Activation activation) {
  Cell c(shape);
  if (!c.count) return;
  Vec8 g = gate.load(gate.index(c.row, c.col), c.count), u = up.load(up.index(c.row, c.col), c.count);
  EACH(i, 8) g[i] = Unit(activation, g[i], u[i]).output();
  out.store(out.index(c.row, c.col), c.count, g);
}

// Replaces `gate` and `up` with their gradients, and `d_out` with the forward's output.
extern "C" __global__ void glu_backward(Shape shape, Tensor gate, Tensor up, Tensor d_out, Activation activation) {
  Cell c(shape);
  if (!c.count) return;
  u64 gate_at = gate.index(c.row, c.col), up_at = up.index(c.row, c.col), out_at = d_out.index(c.row, c.col);
  Vec8 g = gate.load(gate_at, c.count), u = up.load(up_at, c.count), d = d_out.load(out_at, c.count), out;
  EACH(i, 8) {
    Unit unit(activation, g[i], u[i]);
    out[i] = unit.output();
    g[i] = d[i] * unit.up * unit.share * unit.gate_slope;
    u[i] = d[i] * unit.factor * unit.share * unit.up_slope;
  }
  gate.store(gate_at, c.count, g);
  up.store(up_at, c.count, u);
  d_out.store(out_at, c.count, out);
}
