// Adds attention's sinks to softmaxes that were computed without them. A sink has no value, so it only raises the
// log-sum-exp, and shrinks the output by the share that it takes.
#include "tensor.cuh"

// The shape is [tokens · heads, 8 · lanes], where `lanes` is a power of two of neighbouring threads, at most a warp,
// that share one head of one token.
extern "C" __global__ void add_sinks(Shape shape, Tensor out, float* lse, const float* sinks, u32 heads, u32 dim) {
  Cell c(shape);
  float without_sink = c.count ? lse[c.row] : 0.0f;
  // All of a head's lanes read its log-sum-exp before the first replaces it.
  warp_barrier();
  if (!c.count) return;
  float sink = sinks[u32(c.row) % heads];
  float higher = fmaxf(without_sink, sink);
  float lower = fminf(without_sink, sink);
  if (c.col == 0) lse[c.row] = higher + log1pf(expf(lower - higher));

  float share = sigmoid(without_sink - sink);
  for (u64 col = c.col; col < dim; col += shape.cols) {
    int count = within(col, dim);
    Vec8 values = out.load(c.row * dim + col, count);
    EACH(i, 8) values[i] *= share;
    out.store(c.row * dim + col, count, values);
  }
}
