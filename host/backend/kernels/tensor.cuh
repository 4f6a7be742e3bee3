// Buffers of any float type, read and written eight values at a time as f32, and reductions whose
// order is fixed. No kernel sums with atomics.
#pragma once
#include "ptx.cuh"

// This loop is unrolled, so that arrays stay in registers.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

#define MINUS_INFINITY __uint_as_float(0xff800000u)

enum DType : u32 { F32, BF16, F16 };

struct Vec8 {
  float v[8];
  __device__ float& operator[](int i) { return v[i]; }
};

// A buffer of any float type. The type is the same for every thread, so branching on it costs next to nothing.
struct Tensor {
  char* data;
  DType dtype;
  // The number of elements from one row to the next. Only the kernels that take strided buffers read it.
  u32 stride;

  // Returns the index of an element, for `get`, `set`, `load` and `store`.
  __device__ u64 index(u64 row, u64 col) const { return row * stride + col; }

  __device__ float widen(u32 half) const {
    return dtype == BF16 ? __uint_as_float(half << 16) : from_f16(half & 0xffff);
  }

  __device__ float get(u64 at) const {
    return dtype == F32 ? reinterpret_cast<float*>(data)[at] : widen(reinterpret_cast<unsigned short*>(data)[at]);
  }

  // Only f32 and bf16 can be written.
  __device__ void set(u64 at, float value) const {
    if (dtype == F32) {
      reinterpret_cast<float*>(data)[at] = value;
    } else {
      reinterpret_cast<unsigned short*>(data)[at] = bf16_pair(value, 0.0f);
    }
  }

  // Loads `count` values. The rest of the eight are zero.
  __device__ Vec8 load(u64 at, int count) const {
    Vec8 x;
    const char* from = data + at * (dtype == F32 ? 4 : 2);
    if (count < 8 || u64(from) % 16 != 0) {
      EACH(i, 8) x[i] = i < count ? get(at + i) : 0.0f;
    } else if (dtype == F32) {
      Words low = load_words(from), high = load_words(from + 16);
      EACH(i, 4) x[i] = __uint_as_float(low.w[i]), x[i + 4] = __uint_as_float(high.w[i]);
    } else {
      Words pairs = load_words(from);
      EACH(i, 4) x[2 * i] = widen(pairs.w[i]), x[2 * i + 1] = widen(pairs.w[i] >> 16);
    }
    return x;
  }

  __device__ void store(u64 at, int count, Vec8 x) const {
    char* to = data + at * (dtype == F32 ? 4 : 2);
    Words low, high;
    if (count < 8 || u64(to) % 16 != 0) {
      EACH(i, 8) if (i < count) set(at + i, x[i]);
    } else if (dtype == F32) {
      EACH(i, 4) low.w[i] = __float_as_uint(x[i]), high.w[i] = __float_as_uint(x[i + 4]);
      store_words(to, low);
      store_words(to + 16, high);
    } else {
      EACH(i, 4) low.w[i] = bf16_pair(x[2 * i], x[2 * i + 1]);
      store_words(to, low);
    }
  }

  __device__ void store_or_add(u64 at, int count, Vec8 x, bool add) const {
    if (add) {
      Vec8 earlier = load(at, count);
      EACH(i, 8) x[i] += earlier[i];
    }
    store(at, count, x);
  }
};

// Returns how many of the eight values from `col` on are in a row of `cols`.
__device__ inline int within(u64 col, u64 cols) {
  return cols - col < 8 ? int(cols - col) : 8;
}

struct Shape {
  u64 rows, cols;
};

// The place of this thread's values in an elementwise kernel, where each thread takes eight of one row. `count` is zero
// for the threads that fill up the last block.
struct Cell {
  u64 row, col, at;
  int count;

  __device__ Cell(Shape shape) {
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, per_row = (shape.cols + 7) / 8;
    row = thread / per_row;
    col = u64(thread % per_row) * 8;
    at = row * shape.cols + col;
    count = row < shape.rows ? within(col, shape.cols) : 0;
  }
};

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
__device__ inline float tanh_by_sigmoid(float x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }
__device__ inline float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// Clamps `x` to the limits. A NaN stays a NaN.
__device__ inline float clamped(float x, const float (&limits)[2]) {
  return x < limits[0] ? limits[0] : x > limits[1] ? limits[1] : x;
}

// Sums over each group of `lanes` neighbouring lanes. Every lane gets its group's result.
__device__ inline float warp_sum(float value, int lanes = 32) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) value += exchange(value, mask);
  return value;
}

__device__ inline float warp_max(float value, int lanes = 32) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) value = fmaxf(value, exchange(value, mask));
  return value;
}

// Reduces over the block, and gives every thread the result. It needs a float of shared memory for each warp.
template <bool MAX>
__device__ inline float block_reduce(float value) {
  value = MAX ? warp_max(value) : warp_sum(value);
  if (blockDim.x == 32) return value;
  float* of_warp = reinterpret_cast<float*>(shared_memory());
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (u32 warp = 1; warp < blockDim.x / 32; warp++) value = MAX ? fmaxf(value, of_warp[warp]) : value + of_warp[warp];
  __syncthreads();
  return value;
}

__device__ inline float block_sum(float value) { return block_reduce<false>(value); }
__device__ inline float block_max(float value) { return block_reduce<true>(value); }

// Returns the first key that the query `token` sees, in rows that lie end to end. It never falls as `token` rises.
__device__ inline u32 first_key(const u32* positions, u32 token, u32 window) {
  return token - (positions[token] < window ? positions[token] : window - 1);
}
