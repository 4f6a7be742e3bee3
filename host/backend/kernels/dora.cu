// DoRA's operations. src/dora.rs defines them.
#include "quantized.cuh"

// src/cuda/dora.rs declares the same layout.
struct NormArgs {
  float* norms;
  const float *b, *cross;
  u32 rank;
  float scale;
};

// Writes the norm of the block's row. `square` is this thread's share of the squares of the row's weights.
__device__ inline void finish_norm(const NormArgs& args, float square) {
  u64 output = blockIdx.x, outputs = gridDim.x;
  for (u32 r = threadIdx.x; r < args.rank; r += blockDim.x) {
    square += 2.0f * args.scale * args.b[output * args.rank + r] * args.cross[r * outputs + output];
  }
  square = block_sum(square);
  if (threadIdx.x == 0) args.norms[output] = square < 0.0f ? 0.0f : sqrtf(square);
}

// A block takes one row of the weight.
extern "C" __global__ void dora_norms(u64 cols, Tensor weight, NormArgs args) {
  float square = 0.0f;
  for (u64 col = 8 * threadIdx.x; col < cols; col += 8 * blockDim.x) {
    Vec8 values = weight.load(weight.index(blockIdx.x, col), within(col, cols));
    EACH(i, 8) square += values[i] * values[i];
  }
  finish_norm(args, square);
}

// Returns this thread's share of the squares of the block's row.
template <Quantization KIND>
__device__ inline float quantized_square(const QuantizedMatrix& weight, u32 cols) {
  float square = 0.0f;
  for (u32 col = threadIdx.x; col < cols; col += blockDim.x) {
    float value = weight.value<KIND>(blockIdx.x, col);
    square += value * value;
  }
  return square;
}

// A block takes one row of the weight, and reads it straight from its codes.
extern "C" __global__ void dora_quantized_norms(u64 cols, QuantizedMatrix weight, NormArgs args) {
  float square;
  WITH_KIND(weight.kind, square = quantized_square<KIND>(weight, u32(cols)));
  finish_norm(args, square);
}

__device__ inline float over_norm(float value, float norm) { return norm == 0.0f ? 0.0f : value / norm; }

// Loads the bias of a cell's columns. A null bias gives zeros.
__device__ inline Vec8 load_bias(Tensor bias, const Cell& cell) {
  return bias.load(cell.col, bias.data ? cell.count : 0);
}

// `out` may be `x`.
extern "C" __global__ void dora_correction(Shape shape, Tensor out, Tensor x, Tensor bias, Tensor magnitudes,
                                           Tensor norms, u32 accumulate) {
  Cell cell(shape);
  if (cell.count == 0) return;
  Vec8 values = x.load(x.index(cell.row, cell.col), cell.count), offsets = load_bias(bias, cell);
  Vec8 m = magnitudes.load(cell.col, cell.count), n = norms.load(cell.col, cell.count);
  EACH(i, 8) values[i] = over_norm(m[i] - n[i], n[i]) * (values[i] - offsets[i]);
  out.store_or_add(out.index(cell.row, cell.col), cell.count, values, accumulate);
}

// Row i of `sums` becomes Σ dy · (x − bias) over the i-th span of tokens. `shape` is that of `sums`.
extern "C" __global__ void dora_span_sums(Shape shape, Tensor sums, Tensor dy, Tensor x, Tensor bias, u64 tokens,
                                          u64 span_tokens) {
  Cell cell(shape);
  if (cell.count == 0) return;
  Vec8 offsets = load_bias(bias, cell), sum = {};
  u64 first = cell.row * span_tokens;
  u64 end = first + span_tokens < tokens ? first + span_tokens : tokens;
  for (u64 token = first; token < end; token++) {
    Vec8 values = x.load(x.index(token, cell.col), cell.count);
    Vec8 grads = dy.load(dy.index(token, cell.col), cell.count);
    EACH(i, 8) sum[i] += grads[i] * (values[i] - offsets[i]);
  }
  sums.store(cell.at, cell.count, sum);
}

// Adds up the rows of `sums` in order, divides by the norms, and adds the result to `grad`.
extern "C" __global__ void dora_magnitude_grad(Shape shape, Tensor grad, Tensor sums, Tensor norms, u64 spans) {
  Cell cell(shape);
  if (cell.count == 0) return;
  Vec8 total = {}, n = norms.load(cell.col, cell.count);
  for (u64 span = 0; span < spans; span++) {
    Vec8 sum = sums.load(sums.index(span, cell.col), cell.count);
    EACH(i, 8) total[i] += sum[i];
  }
  EACH(i, 8) total[i] = over_norm(total[i], n[i]);
  grad.store_or_add(cell.col, cell.count, total, true);
}
