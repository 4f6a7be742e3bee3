// Takes the place of the product's ptx.cuh, and of what NVRTC builds in. Every other source is the real one.
#pragma once
#include "kernel_api.h"

typedef unsigned int u32;
typedef unsigned long long u64;

#define __device__
#define __global__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __syncthreads emulator_barrier
#define threadIdx (emulator_place().thread)
#define blockIdx (emulator_place().block)
#define blockDim (emulator_place().block_size)
#define gridDim (emulator_place().grid_size)

#define __expf __builtin_expf
#define __fdividef(a, b) ((a) / (b))
#define __log2f __builtin_log2f
#define cosf __builtin_cosf
#define expf __builtin_expf
#define expm1f __builtin_expm1f
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define isfinite __builtin_isfinite
#define log1pf __builtin_log1pf
#define log2f __builtin_log2f
#define logf __builtin_logf
#define sinf __builtin_sinf
#define sqrtf __builtin_sqrtf
#define __float_as_uint(value) __builtin_bit_cast(u32, float(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, u32(bits))

#define UNCHECKED __attribute__((no_sanitize_thread)) inline

struct alignas(16) Words {
  u32 w[4];
};

UNCHECKED Words load_words(const void* from) {
  emulator_access(from, 16, false);
  return *static_cast<const Words*>(from);
}

UNCHECKED void store_words(void* to, Words v) {
  emulator_access(to, 16, true);
  *static_cast<Words*>(to) = v;
}

inline char* shared_memory() { return emulator_shared_memory(); }

inline void copy_async(void* to, const void* from, bool is_present = true) {
  emulator_start_copy(to, from, 16, is_present);
}

inline void copy_word_async(void* to, const void* from, bool is_present = true) {
  emulator_start_copy(to, from, 4, is_present);
}

inline void commit_copies() { emulator_commit_copies(); }

template <int PENDING>
inline void wait_for_copies() {
  emulator_wait_for_copies(PENDING);
}

UNCHECKED void warp_barrier() {
  Lane lane{WARP_BARRIER, 0, nullptr, {}, {}};
  emulator_collective(&lane);
}

UNCHECKED bool any_lane(bool condition) {
  Lane lane{VOTE_ANY, 0, nullptr, {condition}, {}};
  emulator_collective(&lane);
  return lane.words[0];
}

UNCHECKED u32 shuffle(u32 value, int source) {
  Lane lane{SHUFFLE, source, nullptr, {value}, {}};
  emulator_collective(&lane);
  return lane.words[0];
}

UNCHECKED float exchange(float value, int mask) {
  return __uint_as_float(shuffle(__float_as_uint(value), threadIdx.x % 32 ^ mask));
}

inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : __builtin_exp2f(x); }

inline u32 opaque(u32 value) { return value; }

inline float from_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline u32 bf16_pair(float low, float high) {
  auto nearest = [](float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return nearest(low) | nearest(high) << 16;
}

UNCHECKED Words matrices(Collective kind, const void* row) {
  emulator_access(row, 16, false);
  Lane lane{kind, 0, row, {}, {}};
  emulator_collective(&lane);
  return Words{{lane.words[0], lane.words[1], lane.words[2], lane.words[3]}};
}

inline Words load_matrices(const void* row) { return matrices(LOAD_MATRICES, row); }
inline Words load_matrices_transposed(const void* row) { return matrices(LOAD_MATRICES_TRANSPOSED, row); }

UNCHECKED void multiply_add(float (&c)[4], Words a, u32 b0, u32 b1) {
  Lane lane{MULTIPLY_ADD, 0, nullptr, {a.w[0], a.w[1], a.w[2], a.w[3], b0, b1}, {c[0], c[1], c[2], c[3]}};
  emulator_collective(&lane);
  for (int i = 0; i < 4; i++) c[i] = lane.values[i];
}

// Unpacks the driver's array of pointers to arguments.
template <auto KERNEL, class = decltype(KERNEL)>
struct Entry;

template <auto KERNEL, class... Arguments>
struct Entry<KERNEL, void (*)(Arguments...)> {
  template <int... I>
  static UNCHECKED void call(void** arguments) {
    KERNEL(*static_cast<Arguments*>(arguments[I])...);
  }

  static constexpr Kernel describe(unsigned max_threads) {
    constexpr int COUNT = sizeof...(Arguments);
    return {call<__integer_pack(int(sizeof...(Arguments)))...>, max_threads, COUNT, {sizeof(Arguments)...}};
  }
};
