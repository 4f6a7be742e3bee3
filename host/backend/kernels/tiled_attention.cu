// The kernels that run between cuBLAS's GEMMs in tiled flash attention, for any head size and type. A warp takes one
// row of a tile: blockIdx.x is the row, and blockIdx.y the head within the batch.
#include "tensor.cuh"

// A tile has a column for each of this many keys, which makes eight columns for each lane.
constexpr u32 TILE = 256;

struct Tile {
  const u32* positions;
  u32 first_query, first_key, keys, window;
  // The batch's heads are first_head, first_head + head_step and so on, of `heads`.
  u32 heads, first_head, head_step;
  u32 dim;
  // The rows that each head has in the scratch.
  u32 height;
  float scale;

  __device__ u32 query() const { return first_query + blockIdx.x; }

  // Returns this row's index in the scratch.
  __device__ u64 row() const { return blockIdx.y * height + blockIdx.x; }

  __device__ u32 head() const { return first_head + blockIdx.y * head_step; }

  // Returns the index of this row's token and head in [tokens, heads].
  __device__ u64 token_head() const { return u64(query()) * heads + head(); }

  __device__ bool sees(u32 col) const {
    u32 key = first_key + col;
    return col < keys && key <= query() && key >= ::first_key(positions, query(), window);
  }
};

// A softmax's denominator so far, which is sum · exp(highest).
struct OnlineSoftmax {
  float highest, sum;
};

// Takes one step of the online softmax: it turns scores into exponentials relative to the highest score so far, and
// rescales `sums` to match.
extern "C" __global__ void absorb_scores(Tile tile, Tensor scores, Tensor probs, float* sums,
                                         OnlineSoftmax* softmaxes) {
  u32 col = threadIdx.x * 8;
  OnlineSoftmax before = softmaxes[tile.row()];
  // A softmax starts as zeros.
  if (before.sum == 0.0f) before.highest = MINUS_INFINITY;
  Vec8 x = scores.load(tile.row() * TILE + col, 8);
  float highest = before.highest, sum = 0.0f;
  EACH(i, 8) {
    x[i] = tile.sees(col + i) ? x[i] * tile.scale : MINUS_INFINITY;
    highest = fmaxf(highest, x[i]);
  }
  highest = warp_max(highest);
  // A query may have seen nothing yet.
  float base = highest == MINUS_INFINITY ? 0.0f : highest, rescale = expf(before.highest - base);
  EACH(i, 8) sum += x[i] = expf(x[i] - base);
  sum = warp_sum(sum);
  probs.store(tile.row() * TILE + col, 8, x);
  for (u32 i = threadIdx.x; i < tile.dim; i += 32) sums[tile.row() * tile.dim + i] *= rescale;
  __syncthreads();
  if (threadIdx.x == 0) softmaxes[tile.row()] = OnlineSoftmax{highest, before.sum * rescale + sum};
}

// P = exp(S·scale - lse) and dS = P · (dP - δ) · scale.
extern "C" __global__ void score_gradients(Tile tile, Tensor scores, Tensor d_probs, const float* lse,
                                           const float* deltas, Tensor probs, Tensor d_scores) {
  u32 col = threadIdx.x * 8;
  u64 at = tile.row() * TILE + col;
  float query_lse = lse[tile.token_head()], delta = deltas[tile.token_head()];
  Vec8 p = scores.load(at, 8), d = d_probs.load(at, 8);
  EACH(i, 8) {
    bool seen = tile.sees(col + i);
    p[i] = seen ? expf(p[i] * tile.scale - query_lse) : 0.0f;
    d[i] = seen ? p[i] * (d[i] - delta) * tile.scale : 0.0f;
  }
  probs.store(at, 8, p);
  d_scores.store(at, 8, d);
}

// Writes finished sums to their heads in `out`, which may be strided. With `softmaxes`, it divides by them and writes
// their logs.
extern "C" __global__ void store_sums(Tile tile, Tensor out, const float* sums, const OnlineSoftmax* softmaxes,
                                      float* lse) {
  float share = 1.0f;
  if (softmaxes) {
    OnlineSoftmax softmax = softmaxes[tile.row()];
    share = 1.0f / softmax.sum;
    if (threadIdx.x == 0) lse[tile.token_head()] = softmax.highest + logf(softmax.sum);
  }
  for (u32 i = threadIdx.x; i < tile.dim; i += 32) {
    out.set(out.index(tile.query(), tile.head() * tile.dim + i), sums[tile.row() * tile.dim + i] * share);
  }
}
