// The operations of mixtures of experts that weigh, sum or move whole rows. src/experts.rs defines them.
#include "tensor.cuh"

// `transpose` moves squares of this side. src/cuda/experts/mod.rs has the same constant.
constexpr u32 SQUARE_SIDE = 32;

__device__ inline Vec8 times(Vec8 values, float factor) {
  EACH(i, 8) values[i] *= factor;
  return values;
}

// `weights` may be null.
extern "C" __global__ void combine(Shape shape, Tensor out, Tensor sorted, const u32* rows, const float* weights,
                                   u32 top_k, u32 accumulate) {
  Cell cell(shape);
  if (cell.count == 0) return;
  Vec8 sums = {};
  for (u32 slot = 0; slot < top_k; slot++) {
    u64 assignment = cell.row * top_k + slot;
    float weight = weights ? weights[assignment] : 1.0f;
    Vec8 values = sorted.load(sorted.index(rows[assignment], cell.col), cell.count);
    EACH(i, 8) sums[i] += weight * values[i];
  }
  out.store_or_add(cell.at, cell.count, sums, accumulate);
}

// Runs the backward of multiplying one row of `x` by `factor`. It writes that row of `dx`, which may be `x` or `d_out`,
// and returns the gradient for `factor`. The whole block must call it.
__device__ inline float scale_row_backward(Tensor dx, Tensor x, Tensor d_out, u64 row, u64 cols, float factor) {
  float dot = 0.0f;
  for (u64 col = 8 * threadIdx.x; col < cols; col += 8 * blockDim.x) {
    int count = within(col, cols);
    Vec8 values = x.load(x.index(row, col), count);
    Vec8 grads = d_out.load(d_out.index(row, col), count);
    EACH(i, 8) dot += values[i] * grads[i];
    dx.store(dx.index(row, col), count, times(grads, factor));
  }
  return block_sum(dot);
}

// A block takes one assignment.
extern "C" __global__ void weigh_backward(u64 cols, Tensor grad, Tensor sorted, const u32* rows, const float* weights,
                                          float* d_weights) {
  float d_weight = scale_row_backward(grad, sorted, grad, rows[blockIdx.x], cols, weights[blockIdx.x]);
  if (threadIdx.x == 0) d_weights[blockIdx.x] = d_weight;
}

extern "C" __global__ void gate_rows(Shape shape, Tensor out, Tensor x, Tensor gate, u32 accumulate) {
  Cell cell(shape);
  if (cell.count == 0) return;
  float share = sigmoid(gate.get(gate.index(cell.row, 0)));
  out.store_or_add(cell.at, cell.count, times(x.load(cell.at, cell.count), share), accumulate);
}

// A block takes one token.
extern "C" __global__ void gate_rows_backward(u64 cols, Tensor x, Tensor gate, Tensor d_out) {
  u64 gate_at = gate.index(blockIdx.x, 0);
  float share = sigmoid(gate.get(gate_at));
  float d_share = scale_row_backward(x, x, d_out, blockIdx.x, cols, share);
  if (threadIdx.x == 0) gate.set(gate_at, d_share * share * (1.0f - share));
}

// A block moves one square through shared memory, so that it both reads and writes along rows. `shape` is that of `x`.
extern "C" __global__ void transpose(Shape shape, Tensor out, Tensor x, u32 accumulate) {
  // The extra column spreads each column of the square over all banks.
  constexpr u32 STRIDE = SQUARE_SIDE + 1;
  float* square = reinterpret_cast<float*>(shared_memory());
  u32 squares_across = (shape.cols + SQUARE_SIDE - 1) / SQUARE_SIDE;
  u64 top = u64(blockIdx.x / squares_across) * SQUARE_SIDE, left = u64(blockIdx.x % squares_across) * SQUARE_SIDE;
  u32 lane = threadIdx.x % SQUARE_SIDE, first_line = threadIdx.x / SQUARE_SIDE, line_step = blockDim.x / SQUARE_SIDE;
  for (u32 row = first_line; row < SQUARE_SIDE; row += line_step) {
    if (top + row >= shape.rows || left + lane >= shape.cols) break;
    square[row * STRIDE + lane] = x.get(x.index(top + row, left + lane));
  }
  __syncthreads();
  for (u32 col = first_line; col < SQUARE_SIDE; col += line_step) {
    if (top + lane >= shape.rows || left + col >= shape.cols) break;
    u64 at = out.index(left + col, top + lane);
    out.set(at, square[lane * STRIDE + col] + (accumulate ? out.get(at) : 0.0f));
  }
}
