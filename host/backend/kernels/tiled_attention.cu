// The kernels that run between cuBLAS's GEMMs in tiled flash attention, for any head size and type. A warp takes one
// row of a tile: blockIdx.x is the row, and blockIdx.y the head within the batch.
#include "tensor.cuh"

// A tile has this many rows and columns, which makes eight columns for each lane.
constexpr u32 TILE = 256;

struct Tile {
  const u32* positions;
  u32 first_query, first_key, keys, window;
  // The batch's heads are first_head, first_head + head_step and so on, of `heads`.
  u32 heads, first_head, head_step;
  u32 dim;
  float scale;

  __device__ u32 query() const { return first_query + blockIdx.x; }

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

__device__ inline u64 tile_row() { return blockIdx.y * TILE + blockIdx.x; }

// Stores P or dS. In bf16, what rounding takes away goes to a second plane, and both are multiplied.
__device__ inline void store_weights(Tensor weights, u64 at, Vec8 x) {
  weights.store(at, 8, x);
  if (weights.dtype != BF16) return;
  EACH(i, 8) x[i] -= weights.widen(bf16_pair(x[i], 0.0f));
  weights.store(at + u64(gridDim.y) * TILE * TILE, 8, x);
}

// Takes one step of the online softmax: it turns scores into exponentials relative to the highest score so far, and
// rescales `sums` to match.
extern "C" __global__ void absorb_scores(Tile tile, Tensor scores, Tensor probs, float* sums, OnlineSoftmax* softmaxes,
                                         u32 is_first) {
  u32 col = threadIdx.x * 8;
  OnlineSoftmax before = is_first ? OnlineSoftmax{MINUS_INFINITY, 0.0f} : softmaxes[tile_row()];
  Vec8 x = scores.load(tile_row() * TILE + col, 8);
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
  store_weights(probs, tile_row() * TILE + col, x);
  for (u32 i = threadIdx.x; i < tile.dim; i += 32) sums[tile_row() * tile.dim + i] *= rescale;
  __syncthreads();
  if (threadIdx.x == 0) softmaxes[tile_row()] = OnlineSoftmax{highest, before.sum * rescale + sum};
}

// P = exp(S·scale - lse) and dS = P · (dP - δ) · scale.
extern "C" __global__ void score_gradients(Tile tile, Tensor scores, Tensor d_probs, const float* lse,
                                           const float* deltas, Tensor probs, Tensor d_scores) {
  u32 col = threadIdx.x * 8;
  u64 at = tile_row() * TILE + col;
  float query_lse = lse[tile.token_head()], delta = deltas[tile.token_head()];
  Vec8 p = scores.load(at, 8), d = d_probs.load(at, 8);
  EACH(i, 8) {
    bool seen = tile.sees(col + i);
    p[i] = seen ? expf(p[i] * tile.scale - query_lse) : 0.0f;
    d[i] = seen ? p[i] * (d[i] - delta) * tile.scale : 0.0f;
  }
  store_weights(probs, at, p);
  store_weights(d_scores, at, d);
}

// Writes finished sums to their heads in `out`, which may be strided. With `softmaxes`, it divides by them and writes
// their logs.
extern "C" __global__ void store_sums(Tile tile, Tensor out, const float* sums, const OnlineSoftmax* softmaxes,
                                      float* lse) {
  float share = 1.0f;
  if (softmaxes) {
    OnlineSoftmax softmax = softmaxes[tile_row()];
    share = 1.0f / softmax.sum;
    if (threadIdx.x == 0) lse[tile.token_head()] = softmax.highest + logf(softmax.sum);
  }
  for (u32 i = threadIdx.x; i < tile.dim; i += 32) {
    out.set(out.index(tile.query(), tile.head() * tile.dim + i), sums[tile_row() * tile.dim + i] * share);
  }
}
