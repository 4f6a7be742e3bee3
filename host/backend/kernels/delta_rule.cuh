// The inputs of the gated delta rule. src/delta.rs has the formulas.
#pragma once
#include "tensor.cuh"

// The widest head of keys or of values.
constexpr u32 MAX_DIM = 128;
constexpr float L2_NORM_EPS = 1e-6f;

// src/cuda/delta.rs declares the same layout, as `RuleArgs`.
struct DeltaRule {
  Tensor qkv, gates;
  const float *dt_bias, *a_log;
  u32 key_heads, value_heads, key_dim, value_dim;

  __device__ u32 heads_per_key() const { return value_heads / key_heads; }

  // These return the first column of a head in `qkv`.
  __device__ u32 query_col(u32 key_head) const { return key_head * key_dim; }
  __device__ u32 key_col(u32 key_head) const { return (key_heads + key_head) * key_dim; }
  __device__ u32 value_col(u32 head) const { return 2 * key_heads * key_dim + head * value_dim; }

  __device__ float query_length() const { return 1.0f / sqrtf(float(key_dim)); }

  __device__ float b(u32 token, u32 head) const { return gates.get(gates.index(token, head)); }
  __device__ float biased_a(u32 token, u32 head) const {
    return gates.get(gates.index(token, value_heads + head)) + dt_bias[head];
  }

  // Returns α.
  __device__ float decay(u32 token, u32 head) const {
    return expf(-expf(a_log[head]) * softplus(biased_a(token, head)));
  }

  // Returns the derivative of log α by a.
  __device__ float log_decay_slope(u32 token, u32 head) const {
    return -expf(a_log[head]) * sigmoid(biased_a(token, head));
  }
};

// One head of one token, spread over a warp. It is zero past the head's end.
struct HeadVector {
  static constexpr int PER_LANE = MAX_DIM / 32;
  float values[PER_LANE];

  // Returns the place in the head of this lane's i-th value.
  __device__ static u32 col(int i) { return 32 * i + threadIdx.x % 32; }

  // Loads the `dim` values from `first` on.
  __device__ HeadVector(Tensor from, u64 first, u32 dim) {
    EACH(i, PER_LANE) values[i] = col(i) < dim ? from.get(first + col(i)) : 0.0f;
  }

  __device__ HeadVector(const float* from, u32 dim) {
    EACH(i, PER_LANE) values[i] = col(i) < dim ? from[col(i)] : 0.0f;
  }

  __device__ void store(Tensor to, u64 first, u32 dim) const {
    EACH(i, PER_LANE) if (col(i) < dim) to.set(first + col(i), values[i]);
  }

  __device__ void store(float* to, u32 dim) const {
    EACH(i, PER_LANE) if (col(i) < dim) to[col(i)] = values[i];
  }

  __device__ HeadVector times(float factor) const {
    HeadVector product = *this;
    EACH(i, PER_LANE) product.values[i] *= factor;
    return product;
  }

  __device__ HeadVector plus(const HeadVector& other) const {
    HeadVector sum = *this;
    EACH(i, PER_LANE) sum.values[i] += other.values[i];
    return sum;
  }

  // The whole warp must call this, and every lane gets the result.
  __device__ float dot(const HeadVector& other) const {
    float sum = 0.0f;
    EACH(i, PER_LANE) sum += values[i] * other.values[i];
    return warp_sum(sum);
  }

  // Returns the factor that the L2 norm multiplies by. The whole warp must call this.
  __device__ float inverse_norm() const { return 1.0f / sqrtf(dot(*this) + L2_NORM_EPS); }
};
