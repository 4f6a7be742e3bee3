// Everything that is particular to the hardware. The kernels are otherwise plain C++, and need no
// header from a CUDA toolkit.
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;

// Four words, moved by one instruction. Their address must be a multiple of 16.
struct alignas(16) Words {
  u32 w[4];
};

__device__ inline Words load_words(const void* from) {
  uint4 v = *static_cast<const uint4*>(from);
  return Words{{v.x, v.y, v.z, v.w}};
}

__device__ inline void store_words(void* to, Words v) {
  *static_cast<uint4*>(to) = make_uint4(v.w[0], v.w[1], v.w[2], v.w[3]);
}

// Returns the block's dynamic shared memory, which is as large as the launch asked for.
__device__ inline char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Starts to copy 16 bytes from global to shared memory. Both addresses must be multiples of 16. Unless `is_present`,
// it reads nothing and writes zeros.
//
// Nobody may touch the target until this thread has called `commit_copies` and `wait_for_copies`. Other threads need
// a barrier after that too. A thread must wait for all of its copies before it ends.
__device__ inline void copy_async(void* to, const void* from, bool is_present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(u32(__cvta_generic_to_shared(to))), "l"(from), "r"(is_present ? 16 : 0)
               : "memory");
}

// Works like `copy_async`, but on 4 bytes.
__device__ inline void copy_word_async(void* to, const void* from, bool is_present = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(u32(__cvta_generic_to_shared(to))), "l"(from), "r"(is_present ? 4 : 0)
               : "memory");
}

// Makes a group of the copies that this thread has started since its last group. A group may be empty.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies, except the newest PENDING.
template <int PENDING>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Works like `__syncthreads`, but among the lanes of one warp. The whole warp must call it.
__device__ inline void warp_barrier() { __syncwarp(); }

// Tells whether `condition` holds in any lane. The whole warp must call it.
__device__ inline bool any_lane(bool condition) { return __any_sync(0xffffffffu, condition); }

// Returns the `value` of `lane`, which each caller chooses for itself. The whole warp must call this shuffle.
__device__ inline u32 shuffle(u32 value, int lane) { return __shfl_sync(0xffffffffu, value, lane); }

// Returns the `value` of the lane whose number is ours XOR `mask`. The whole warp must call this shuffle.
__device__ inline float exchange(float value, int mask) {
  return __shfl_xor_sync(0xffffffffu, value, mask);
}

// Returns 2 to the power of `x` in one instruction, within 2 ulp. A result below 2⁻¹²⁶ is zero.
__device__ inline float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Returns `value`, but hides that from the optimizer. What is derived from the result is then computed where it is
// used, and not once at the start, after which it would take up a register for the rest of the kernel.
__device__ inline u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline float from_f16(unsigned short bits) {
  float value;
  asm("{ .reg .f16 h; mov.b16 h, %1; cvt.f32.f16 %0, h; }" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds two values to bf16, and packs the first into the low half.
__device__ inline u32 bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Loads four 8 × 8 matrices of bf16 from shared memory. Lane l gives the address of row l % 8 of
// matrix l / 8. Word i of its result is from matrix i: row l / 4, columns 2·(l % 4) and the next.
__device__ inline Words load_matrices(const void* row) {
  Words r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.w[0]), "=r"(r.w[1]), "=r"(r.w[2]), "=r"(r.w[3])
               : "r"(u32(__cvta_generic_to_shared(row)))
               : "memory");
  return r;
}

// Works like `load_matrices`, but transposes each matrix.
__device__ inline Words load_matrices_transposed(const void* row) {
  Words r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.w[0]), "=r"(r.w[1]), "=r"(r.w[2]), "=r"(r.w[3])
               : "r"(u32(__cvta_generic_to_shared(row)))
               : "memory");
  return r;
}

// c[16 × 8] += a[16 × 16] · b[16 × 8] on the tensor cores, by the whole warp.
// With g = lane / 4 and t = 2·(lane % 4), a lane holds these, each with its neighbour at t + 1:
//   a: (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8)    b: (t, g), (t + 8, g)    c: (g, t), (g + 8, t)
__device__ inline void multiply_add(float (&c)[4], Words a, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.w[0]), "r"(a.w[1]), "r"(a.w[2]), "r"(a.w[3]), "r"(b0), "r"(b1));
}
