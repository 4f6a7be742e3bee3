// The scratch in which the gated delta rule works on one span of tokens. src/cuda/delta.rs describes its matrices.
#pragma once
#include "delta_rule.cuh"

constexpr u32 CHUNK = 64;
// The threads in a block of most kernels.
constexpr u32 THREADS = 256;
constexpr u32 WARPS = THREADS / 32;

// One token's α and β, and its decays from the state that enters its chunk and to the state that leaves it.
struct Gate {
  float decay, beta, entering, leaving;
};

// Each array has an item for each chunk and each value head. A short chunk is padded with tokens that change nothing:
// their α is one, and all else is zero. src/cuda/delta.rs declares the same layout, as `SpanArgs`.
struct Span {
  DeltaRule rule;
  const u32* positions;
  Gate* gates;
  float *qk, *scores, *mixing, *updates, *d_read, *d_qk, *temporary, *states, *d_states;
  u32 len;

  __device__ u64 item(u32 chunk, u32 head) const { return u64(chunk) * rule.value_heads + head; }

  // Returns the item of a block whose grid goes across the chunks, and down the heads.
  __device__ u64 own_item() const { return item(blockIdx.x, blockIdx.y); }

  // Returns the number of tokens in a chunk, without its padding.
  __device__ u32 chunk_len(u32 chunk) const { return len - chunk * CHUNK < CHUNK ? len - chunk * CHUNK : CHUNK; }
};

// Returns token t's row in an array of `[items, CHUNK, cols]`.
__device__ inline float* token_row(float* array, u64 item, u32 t, u32 cols) {
  return array + (item * CHUNK + t) * cols;
}

// Returns token t's row in the upper half of an item, in an array of `[items, 2 · CHUNK, cols]`.
__device__ inline float* upper_row(float* array, u64 item, u32 t, u32 cols) {
  return token_row(array, 2 * item, t, cols);
}

// Returns token t's row in the lower half of an item, in an array of `[items, 2 · CHUNK, cols]`.
__device__ inline float* lower_row(float* array, u64 item, u32 t, u32 cols) {
  return token_row(array, 2 * item + 1, t, cols);
}
