// How keys and values stream past a block of queries, in the forward and in the kernel for dq.
#pragma once
#include "attention_mask.cuh"

// The TOKENS queries of one head that a block owns.
template <int TOKENS>
struct QueryBlock {
  u32 head, first;

  // Late queries see the most keys, so their blocks start first.
  __device__ QueryBlock() : head(blockIdx.x), first((gridDim.y - 1 - blockIdx.y) * TOKENS) {}
};

// The keys and values that a block sees, STEP tokens at a time. Its two stages are at the start of shared memory.
// The whole block must call its methods.
template <int D, int STEP, int THREADS>
struct KeyStream {
  static constexpr u32 STAGE_BYTES = 2 * Tile<D, STEP>::BYTES;

  u32 kv_head;
  // The first key of the current step, and the end of the last step.
  u32 first, end;
  // The current stage's offset in shared memory.
  u32 stage = 0;

  // Starts to load the first step, as one group of copies. The second stage stays unused until `begin_step`.
  template <int TOKENS>
  __device__ KeyStream(const Operands& o, QueryBlock<TOKENS> block)
      : kv_head(block.head / o.group),
        first(keys_seen_by(o, block.first).first),
        end(smaller(block.first + TOKENS, o.tokens)) {
    start_load(o, stage, first);
  }

  __device__ Tile<D, STEP> keys() const { return {stage}; }
  __device__ Tile<D, STEP> values() const { return {stage + STAGE_BYTES / 2}; }

  // Waits for the current step's tiles, and starts to load those of the next step.
  __device__ void begin_step(const Operands& o) const {
    wait_for_copies<0>();
    __syncthreads();  // This stage is whole, and nobody reads the other any more.
    if (first + STEP < end) start_load(o, stage ^ STAGE_BYTES, first + STEP);
  }

  // Moves on to the next step, and tells whether there is one.
  __device__ bool advance() {
    first += STEP;
    stage ^= STAGE_BYTES;
    return first < end;
  }

 private:
  __device__ void start_load(const Operands& o, u32 into, u32 from) const {
    Tile<D, STEP>{into}.template start_load<THREADS>(o.k, kv_head * D, from, end);
    Tile<D, STEP>{into + STAGE_BYTES / 2}.template start_load<THREADS>(o.v, kv_head * D, from, end);
    commit_copies();
  }
};
