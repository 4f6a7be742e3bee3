// The short causal depthwise convolution, and its backward. A thread takes eight neighbouring channels of one token.
#include "tensor.cuh"

// src/cuda/conv.rs declares the same layout.
struct ConvArgs {
  Tensor x, weight;
  // Its `data` is null if there is no bias.
  Tensor bias;
  const u32* positions;
  u64 taps;
  u32 silu;

  // Returns the weights of the input that lies `distance` tokens before the output.
  __device__ Vec8 weights(Cell c, u64 distance) const {
    return weight.load(weight.index(taps - 1 - distance, c.col), c.count);
  }

  // Returns this thread's pre-activations.
  __device__ Vec8 sums(Cell c) const {
    Vec8 sum = {};
    if (bias.data) sum = bias.load(c.col, c.count);
    for (u64 back = 0; back < taps && back <= positions[c.row]; back++) {
      Vec8 v = x.load(x.index(c.row - back, c.col), c.count);
      Vec8 w = weights(c, back);
      EACH(i, 8) sum[i] += v[i] * w[i];
    }
    return sum;
  }
};

extern "C" __global__ void conv(Shape shape, ConvArgs op, Tensor out) {
  Cell c(shape);
  if (!c.count) return;
  Vec8 sum = op.sums(c);
  if (op.silu) {
    EACH(i, 8) sum[i] *= sigmoid(sum[i]);
  }
  out.store(out.index(c.row, c.col), c.count, sum);
}

// Turns the gradient for SiLU's output into that for the pre-activations, in place.
extern "C" __global__ void conv_sums_backward(Shape shape, ConvArgs op, Tensor grad) {
  Cell c(shape);
  if (!c.count) return;
  Vec8 sum = op.sums(c);
  Vec8 d = grad.load(grad.index(c.row, c.col), c.count);
  EACH(i, 8) d[i] *= sigmoid(sum[i]) * (1.0f + sum[i] * (1.0f - sigmoid(sum[i])));
  grad.store(grad.index(c.row, c.col), c.count, d);
}

extern "C" __global__ void conv_backward(Shape shape, ConvArgs op, Tensor d_sums, Tensor dx) {
  Cell c(shape);
  if (!c.count) return;
  Vec8 sum = {};
  for (u64 ahead = 0; ahead < op.taps && c.row + ahead < shape.rows && op.positions[c.row + ahead] >= ahead; ahead++) {
    Vec8 d = d_sums.load(d_sums.index(c.row + ahead, c.col), c.count);
    Vec8 w = op.weights(c, ahead);
    EACH(i, 8) sum[i] += d[i] * w[i];
  }
  dx.store(dx.index(c.row, c.col), c.count, sum);
}
