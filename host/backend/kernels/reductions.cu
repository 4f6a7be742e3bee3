// The kernels that reduce over a row. The threads of a block work on one row together.
#include "rows.cuh"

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
