// out = scale · x·Wᵀ (+ out) for a few tokens, straight from the codes of a quantized W. Such a product is bound by
// reading W, which a dequantized copy would make several times as large.
//
// A block takes 32 rows of W, and its warps take turns along those rows. Each lane dequantizes its codes to the bf16
// values that `dequantize` gives, and hands them to the tensor cores. The order of the columns does not matter to the
// sum, so a lane takes 32 neighbouring columns of both W and x, and uses them wherever the instruction wants its share.
#include "quantized.cuh"

// src/cuda/quantized.rs has the same constants.
constexpr u32 WARPS = 8, THREADS = 32 * WARPS, BLOCK_ROWS = 32, LANE_COLS = 32, SUMS_STRIDE = BLOCK_ROWS + 4;

// The four lanes that share a row take this many of its columns in a turn.
constexpr u32 WARP_COLS = 4 * LANE_COLS;

// A lane works on rows g, g + 8 and so on of its block, where g has the meaning that it has in `multiply_add`.
constexpr int LANE_ROWS = BLOCK_ROWS / 8;

// src/cuda/quantized.rs declares the same layout. `x` is bf16, and its rows are aligned to 16 bytes.
struct QuantizedMatmulArgs {
  Tensor out, x;
  QuantizedMatrix weight;
  u32 tokens, add;
  float scale;
};

// The stored form of what one lane takes of W in one turn.
template <Quantization KIND>
struct LaneWeights {
  static constexpr int PER_WORD = codes_per_word(KIND), LOADS = LANE_COLS / PER_WORD / 4;
  Words codes[LANE_ROWS][LOADS];
  StoredScale<KIND> scales[LANE_ROWS];

  // Past the last row or column, it loads others in their place. Nothing of those reaches the output.
  __device__ void load(const QuantizedMatrix& weight, u32 first_row, u32 wanted_col) {
    u32 col = wanted_col < weight.cols ? wanted_col : 0;
    EACH(r, LANE_ROWS) {
      u32 row = first_row + 8 * r < weight.rows ? first_row + 8 * r : 0;
      EACH(i, LOADS) codes[r][i] = load_words(weight.code_address<KIND>(row, col) + 16 * i);
      scales[r] = weight.load_scale<KIND>(row, col);
    }
  }

  // Returns two neighbouring values of a row in bf16. `col` is even, and counts from the lane's first column.
  __device__ u32 pair(int r, int col, float scale, const float* levels) const {
    u32 word = codes[r][col / PER_WORD / 4].w[col / PER_WORD % 4];
    float first = level_in<KIND>(word, col % PER_WORD, levels);
    float second = level_in<KIND>(word, col % PER_WORD + 1, levels);
    return bf16_pair(first * scale, second * scale);
  }
};

// Writes each warp's share of the sums to `all_sums`, as [warp][token][SUMS_STRIDE], for up to 8 · TILES tokens.
template <Quantization KIND, int TILES>
__device__ inline void multiply(const QuantizedMatmulArgs& op, float* all_sums) {
  u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
  u32 first_row = blockIdx.x * BLOCK_ROWS + g;
  u32 lane_col = threadIdx.x % 4 * LANE_COLS;
  LaneWeights<KIND> next;
  next.load(op.weight, first_row, warp * WARP_COLS + lane_col);
  const float* levels = share_levels<KIND>();

  float sums[LANE_ROWS / 2][TILES][4] = {};
  for (u32 warp_col = warp * WARP_COLS; warp_col < op.weight.cols; warp_col += WARPS * WARP_COLS) {
    // The next turn's codes are on their way during this turn's arithmetic.
    u32 col = warp_col + lane_col;
    LaneWeights<KIND> current = next;
    next.load(op.weight, first_row, col + WARPS * WARP_COLS);
    float scales[LANE_ROWS];
    EACH(r, LANE_ROWS) scales[r] = current.scales[r].decode();

    EACH(run, int(LANE_COLS / 8)) {
      Words x[TILES];
      EACH(tile, TILES) {
        bool is_present = 8 * tile + g < op.tokens && col < op.weight.cols;
        x[tile] = is_present ? load_words(op.x.data + 2 * op.x.index(8 * tile + g, col + 8 * run)) : Words{};
      }
      EACH(half, 2) EACH(m, LANE_ROWS / 2) {
        Words weights;
        EACH(w, 4) {
          int r = 2 * m + w % 2;
          weights.w[w] = current.pair(r, 8 * run + 4 * half + w / 2 * 2, scales[r], levels);
        }
        EACH(tile, TILES) multiply_add(sums[m][tile], weights, x[tile].w[2 * half], x[tile].w[2 * half + 1]);
      }
    }
  }

  EACH(m, LANE_ROWS / 2) EACH(tile, TILES) EACH(n, 4) {
    u32 token = 8 * tile + t + n % 2;
    all_sums[(warp * 8 * TILES + token) * SUMS_STRIDE + 16 * m + n / 2 * 8 + g] = sums[m][tile][n];
  }
}

template <int TILES>
__device__ inline void quantized_matmul(const QuantizedMatmulArgs& op) {
  // The levels of a 4-bit code come first in shared memory.
  float* all_sums = reinterpret_cast<float*>(shared_memory()) + 16;
  WITH_KIND(op.weight.kind, multiply<KIND, TILES>(op, all_sums));
  __syncthreads();

  u32 lane = threadIdx.x % 32;
  u32 out_col = blockIdx.x * BLOCK_ROWS + lane;
  if (out_col >= op.weight.rows) return;
  for (u32 token = threadIdx.x / 32; token < op.tokens; token += WARPS) {
    float sum = 0.0f;
    EACH(warp, int(WARPS)) sum += all_sums[(warp * 8 * TILES + token) * SUMS_STRIDE + lane];
    u64 at = op.out.index(token, out_col);
    op.out.set(at, op.scale * sum + (op.add ? op.out.get(at) : 0.0f));
  }
}

// The number in a kernel's name is the most tokens that it takes.
extern "C" __global__ void __launch_bounds__(THREADS) quantized_matmul_16(QuantizedMatmulArgs op) {
  quantized_matmul<2>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) quantized_matmul_32(QuantizedMatmulArgs op) {
  quantized_matmul<4>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) quantized_matmul_64(QuantizedMatmulArgs op) {
  quantized_matmul<8>(op);
}
