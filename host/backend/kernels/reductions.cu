// The kernels that reduce over a row. The threads of a block work on one row together.
#include "tensor.cuh"

// Each thread takes every blockDim-th run of eight columns.
#define EACH_RUN(col, cols) for (u64 col = threadIdx.x * 8; col < (cols); col += blockDim.x * 8)

// Returns this thread's share of Σ a·b, over `cols` values from `row` on.
__device__ inline float partial_dot(Tensor a, Tensor b, u64 row, u64 cols) {
  float sum = 0.0f;
  EACH_RUN(col, cols) {
    Vec8 x = a.load(row + col, within(col, cols)), y = b.load(row + col, within(col, cols));
    EACH(i, 8) sum += x[i] * y[i];
  }
  return sum;
}

__device__ inline float inverse_rms(Tensor x, u64 row, u64 cols, float eps) {
  return 1.0f / sqrtf(block_sum(partial_dot(x, x, row, cols)) / float(cols) + eps);
}

// Writes the norm of the block's row of x. Its weights start at element `weights` of `weight`.
__device__ inline void normalize_row(u64 cols, Tensor out, Tensor x, Tensor weight, u64 weights, float eps) {
  u64 row = blockIdx.x * cols;
  float r = inverse_rms(x, row, cols, eps);
  EACH_RUN(col, cols) {
    int count = within(col, cols);
    Vec8 values = x.load(row + col, count), w = weight.load(weights + col, count);
    EACH(i, 8) values[i] = values[i] * r * w[i];
    out.store(row + col, count, values);
  }
}

// Row i of x uses row i % weight_rows of the weight.
extern "C" __global__ void rms_norm(u64 cols, Tensor out, Tensor x, Tensor weight, u32 weight_rows, float eps) {
  normalize_row(cols, out, x, weight, blockIdx.x % weight_rows * cols, eps);
}

// Each thread reads back only the rounded sums that it has just stored, which are still in the cache.
extern "C" __global__ void add_rms_norm(u64 cols, Tensor out, Tensor sum, Tensor addend, Tensor weight, float eps) {
  u64 row = blockIdx.x * cols;
  EACH_RUN(col, cols) {
    int count = within(col, cols);
    sum.store_or_add(row + col, count, addend.load(row + col, count), true);
  }
  normalize_row(cols, out, sum, weight, 0, eps);
}

// With g = dy·w and r = 1/rms: dx = r·g - x · r³ · mean(g·x). `dx` may be `dy`.
extern "C" __global__ void rms_norm_backward(u64 cols, Tensor dx, Tensor dy, Tensor x, Tensor weight, u32 weight_rows,
                                             float eps, u32 add) {
  u64 row = blockIdx.x * cols, weights = blockIdx.x % weight_rows * cols;
  float r = inverse_rms(x, row, cols, eps), along = 0.0f;
  EACH_RUN(col, cols) {
    int count = within(col, cols);
    Vec8 values = x.load(row + col, count), d = dy.load(row + col, count), w = weight.load(weights + col, count);
    EACH(i, 8) along += d[i] * w[i] * values[i];
  }
  along = r * r * r * block_sum(along) / float(cols);
  EACH_RUN(col, cols) {
    int count = within(col, cols);
    Vec8 values = x.load(row + col, count), d = dy.load(row + col, count), w = weight.load(weights + col, count);
    EACH(i, 8) d[i] = r * d[i] * w[i] - values[i] * along;
    dx.store_or_add(row + col, count, d, add);
  }
}

// The maximum of no values. It is finite, because -∞ minus -∞ would be NaN.
constexpr float LOWEST = -3e38f;

// Applies the soft cap to `logits`, unless `cap` is zero, and returns each one's derivative.
__device__ inline Vec8 apply_cap(Vec8& logits, float cap) {
  Vec8 slopes;
  EACH(i, 8) slopes[i] = 1.0f;
  if (cap == 0.0f) return slopes;
  EACH(i, 8) {
    float share = tanh_by_sigmoid(logits[i] / cap);
    logits[i] = cap * share;
    slopes[i] = 1.0f - share * share;
  }
  return slopes;
}

extern "C" __global__ void cross_entropy(u64 cols, Tensor logits, const u32* targets, Tensor weights,
                                         Tensor log_probs, float inverse_temperature, float cap) {
  u64 row = blockIdx.x * cols, target = targets[blockIdx.x];
  float weight = inverse_temperature * weights.get(blockIdx.x);

  // Each thread takes an online softmax over its own values, so that one pass gives both the maximum and the sum.
  float own_highest = LOWEST, own_sum = 0.0f;
  EACH_RUN(col, cols) {
    Vec8 x = logits.load(row + col, within(col, cols));
    apply_cap(x, cap);
    float before = own_highest;
    EACH(i, 8) if (col + i < cols) own_highest = fmaxf(own_highest, x[i]);
    own_sum *= expf((before - own_highest) * inverse_temperature);
    EACH(i, 8) if (col + i < cols) own_sum += expf((x[i] - own_highest) * inverse_temperature);
  }
  float highest = block_max(own_highest);
  float sum = block_sum(own_sum * expf((own_highest - highest) * inverse_temperature));

  EACH_RUN(col, cols) {
    Vec8 x = logits.load(row + col, within(col, cols));
    Vec8 slopes = apply_cap(x, cap);
    EACH(i, 8) {
      if (col + i == target) {
        float log_prob = (x[i] - highest) * inverse_temperature - logf(sum);
        log_probs.set(blockIdx.x, log_prob);
        x[i] = slopes[i] * weight * expm1f(log_prob);
      } else {
        x[i] = slopes[i] * weight / sum * expf((x[i] - highest) * inverse_temperature);
      }
    }
    logits.store(row + col, within(col, cols), x);
  }
}

// out[i] = Σ a·b over the i-th run of `cols` values, of `total` in all.
extern "C" __global__ void row_dots(u64 cols, float* out, Tensor a, Tensor b, u64 total) {
  u64 row = blockIdx.x * cols;
  float sum = block_sum(partial_dot(a, b, row, total - row < cols ? total - row : cols));
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

// Computes total += Σ parts, in one block.
extern "C" __global__ void add_up(u64 cols, float* total, const float* parts) {
  float sum = 0.0f;
  for (u64 col = threadIdx.x; col < cols; col += blockDim.x) sum += parts[col];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *total += sum;
}
