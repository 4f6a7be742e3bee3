// What the kernels of fused attention have in common. They compute causal flash attention on the tensor cores, in bf16.
//
// With S = q·kᵀ·scale, P = softmax(S), δ = rowsum(dO·O) and dS = P·(dO·vᵀ - δ)·scale:
// O = P·v, dq = dS·k, dk = dSᵀ·q and dv = Pᵀ·dO.
//
// A block owns some tokens of one head and keeps them in registers. The other tokens stream past them through two
// stages of shared memory, so that one stage is being filled while the other is read. The backward has one kernel for
// blocks of queries and one for blocks of keys, so that each block owns what it sums, and no sum needs atomics.
// blockIdx.x is the head and blockIdx.y picks the tokens, so all heads of the same tokens start together.
// Blocks ignore where packed rows begin and end, because the mask keeps rows apart.
//
// The sizes of blocks let 8 warps fit a multiprocessor with 100 KiB of shared memory, which takes two blocks of 4 warps
// and at most 49 KiB, or one of 8 warps and at most 99 KiB. Heads of 128 and 256 use nearly all 255 registers of a
// lane, so check the compiled code for spills after any change.
#pragma once
#include "tensor.cuh"

// The kernels keep scores in base 2, because the hardware computes 2ˣ in one instruction.
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

// The only argument of every kernel. `fused_attention.rs` declares the same layout.
struct Operands {
  // These are bf16, and each of their rows starts at a multiple of 16 bytes.
  Tensor q, k, v, out, d_out, dq, dk, dv;
  float *lse, *deltas;  // [tokens, heads]
  const u32* positions;
  u32 tokens, heads, window;
  // The number of query heads that share a KV head.
  u32 group;
  float scale;
};

__device__ inline u32 lane_index() { return threadIdx.x % 32; }
__device__ inline u32 warp_index() { return threadIdx.x / 32; }
__device__ constexpr u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
__device__ constexpr u32 larger(u32 a, u32 b) { return a > b ? a : b; }

// Tells whether a kernel has this many threads, tokens and bytes of shared memory in a block. Each kernel asserts the
// numbers that `fused_attention.rs` launches it with.
template <class Kernel>
__device__ constexpr bool has_block(u32 threads, u32 tokens, u32 shared_bytes) {
  return Kernel::THREADS == threads && Kernel::TOKENS == tokens && Kernel::SHARED_BYTES == shared_bytes;
}
