// The grouped products in f32, without the tensor cores. They serve f32 activations, and are what the kernels of
// expert_product_mma.cu must agree with before they are used.
#include "expert_product.cuh"

// Each thread sums eight neighbouring values of the output. src/cuda/experts/products.rs has the same sizes.
struct PlainProduct {
  static constexpr u32 HEIGHT = 32, WIDTH = 64, DEPTH = 32;
  static_assert(HEIGHT * WIDTH == 8 * THREADS);

  // Copies one step of an operand to `tile`, as [DEPTH][SIDE]. Only what lies in the window is sure to be written.
  template <u32 SIDE, class Of>
  __device__ static void stage(float* tile, Of operand, u32 start) {
    constexpr bool ALONG_ROWS = Of::ALONG_ROWS;
    constexpr u32 RUNS_PER_ROW = (ALONG_ROWS ? DEPTH : SIDE) / 8;
    Window window = operand.step(start, DEPTH);
    u32 row = threadIdx.x / RUNS_PER_ROW, col = threadIdx.x % RUNS_PER_ROW * 8;
    if (row >= window.rows || col >= window.cols) return;
    Vec8 values = window.load<Of::MAY_BE_QUANTIZED>(operand.source, row, col);
    EACH(i, 8) tile[ALONG_ROWS ? (col + i) * SIDE + row : row * SIDE + col + i] = values[i];
  }

  template <class Left, class Right>
  __device__ static void multiply(const OutputTile& out, Left left, Right right) {
    float* left_tile = reinterpret_cast<float*>(shared_memory());
    float* right_tile = left_tile + DEPTH * HEIGHT;
    u32 row = threadIdx.x / (WIDTH / 8), col = threadIdx.x % (WIDTH / 8) * 8;
    bool has_output = row < out.window.rows && col < out.window.cols;
    Vec8 sums = {};
    for (u32 start = 0; start < left.inner(); start += DEPTH) {
      stage<HEIGHT>(left_tile, left, start);
      stage<WIDTH>(right_tile, right, start);
      __syncthreads();
      u32 depth = has_output ? at_most(left.inner() - start, DEPTH) : 0;
      for (u32 k = 0; k < depth; k++) {
        float factor = left_tile[k * HEIGHT + row];
        EACH(half, 2) {
          Words values = load_words(right_tile + k * WIDTH + col + 4 * half);
          EACH(i, 4) sums[4 * half + i] += factor * __uint_as_float(values.w[i]);
        }
      }
      __syncthreads();
    }
    out.write(row, col, sums);
  }
};

// As in BLAS, a kernel whose name ends in `t` transposes the weights, and one that ends in `n` does not. Bounds of two
// blocks keep the compiler from spilling registers to fit more.
extern "C" __global__ void __launch_bounds__(THREADS, 2) grouped_matmul_plain_t(GroupedMatmulArgs op) {
  grouped_matmul<PlainProduct, true>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) grouped_matmul_plain_n(GroupedMatmulArgs op) {
  grouped_matmul<PlainProduct, false>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) grouped_weight_grad_plain(GroupedWeightGradArgs op) {
  grouped_weight_grad<PlainProduct>(op);
}
