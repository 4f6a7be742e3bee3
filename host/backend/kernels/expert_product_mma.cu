// The grouped products on the tensor cores, for bf16 activations and weights of any type.
//
// Both operands stream through double-buffered tiles of bf16 in shared memory, and the next step is fetched during
// this step's arithmetic. Quantized weights are decoded on the way, so no widened copy of them exists in global memory.
// Warps skip the fragments that lie outside the output, so an expert with few rows costs little arithmetic.
#include "expert_tile.cuh"

// The levels of a 4-bit code come first in shared memory. They get a whole line, so that the tiles start on one.
constexpr u32 LEVELS_BYTES = 128;

// A block sums a tile of TILE_HEIGHT × TILE_WIDTH in steps of DEPTH. Its warps form a grid of WARPS_DOWN × WARPS_ACROSS
// over the tile. If there are warps left, several such grids take turns along the depth. SHARED_BYTES is what
// src/cuda/experts/products.rs launches it with.
template <u32 TILE_HEIGHT, u32 TILE_WIDTH, u32 DEPTH, u32 WARPS_DOWN, u32 WARPS_ACROSS, u32 SHARED_BYTES>
struct MmaProduct {
  static constexpr u32 HEIGHT = TILE_HEIGHT, WIDTH = TILE_WIDTH;
  static constexpr u32 WARPS_DEEP = THREADS / 32 / WARPS_DOWN / WARPS_ACROSS;
  // A warp has this many fragments of 16 in each direction. They alternate with those of the other warps, so that all
  // warps share the work of a tile that is not full.
  static constexpr int DOWN = HEIGHT / 16 / WARPS_DOWN, ACROSS = WIDTH / 16 / WARPS_ACROSS;
  static constexpr int DEEP = DEPTH / 16 / WARPS_DEEP;
  // The padding spreads the rows that a warp writes at once over the banks.
  static constexpr u32 SUMS_STRIDE = WIDTH + 8;

  // The two halves of each fragment are laid out as `multiply_add` leaves them.
  typedef float Sums[DOWN][ACROSS][2][4];

  __device__ static u32 row_of(int down) { return 16 * (down * WARPS_DOWN + threadIdx.x / 32 % WARPS_DOWN); }
  __device__ static u32 col_of(int across) {
    return 16 * (across * WARPS_ACROSS + threadIdx.x / 32 / WARPS_DOWN % WARPS_ACROSS);
  }
  __device__ static u32 layer() { return threadIdx.x / 32 / (WARPS_DOWN * WARPS_ACROSS); }

  // Adds the product of two tiles, which hold `depth` of the inner dimension, to this warp's sums.
  template <class LeftTile, class RightTile>
  __device__ static void add_step(Sums& sums, char* left, char* right, u32 depth, Window out) {
    if (row_of(0) >= out.rows || col_of(0) >= out.cols) return;
    EACH(deep, DEEP) {
      u32 k = 16 * (deep * WARPS_DEEP + layer());
      if (k >= depth) return;
      Words b[ACROSS];
      EACH(across, ACROSS) b[across] = RightTile::fragment(right, col_of(across), k);
      EACH(down, DOWN) {
        if (row_of(down) >= out.rows) continue;
        Words a = LeftTile::fragment(left, row_of(down), k);
        EACH(across, ACROSS) EACH(half, 2) {
          multiply_add(sums[down][across][half], a, b[across].w[half], b[across].w[half + 2]);
        }
      }
    }
  }

  // Passes the sums through shared memory, where the layers of warps are added up and whole rows are formed.
  __device__ static void write(const OutputTile& out, const Sums& sums) {
    static_assert(WARPS_DEEP * HEIGHT * SUMS_STRIDE * sizeof(float) <= SHARED_BYTES);
    float* all_sums = reinterpret_cast<float*>(shared_memory());
    u32 lane = threadIdx.x % 32;
    EACH(down, DOWN) EACH(across, ACROSS) EACH(half, 2) EACH(i, 4) {
      u32 row = row_of(down) + i / 2 * 8 + lane / 4, col = col_of(across) + 8 * half + lane % 4 * 2 + i % 2;
      if (row < out.window.rows) all_sums[(layer() * HEIGHT + row) * SUMS_STRIDE + col] = sums[down][across][half][i];
    }
    __syncthreads();

    u32 col = threadIdx.x % (WIDTH / 8) * 8;
    for (u32 row = threadIdx.x / (WIDTH / 8); row < out.window.rows; row += THREADS / (WIDTH / 8)) {
      Vec8 totals = {};
      EACH(of_layer, int(WARPS_DEEP)) EACH(half, 2) {
        Words part = load_words(all_sums + (of_layer * HEIGHT + row) * SUMS_STRIDE + col + 4 * half);
        EACH(i, 4) totals[4 * half + i] += __uint_as_float(part.w[i]);
      }
      out.write(row, col, totals);
    }
  }

  template <class Left, class Right>
  __device__ static void multiply(const OutputTile& out, Left left_operand, Right right_operand) {
    typedef Tile<HEIGHT, DEPTH, Left> LeftTile;
    typedef Tile<WIDTH, DEPTH, Right> RightTile;
    constexpr u32 STAGE_BYTES = LeftTile::BYTES + RightTile::BYTES;
    static_assert(LEVELS_BYTES + 2 * STAGE_BYTES <= SHARED_BYTES);
    LeftTile left{left_operand};
    RightTile right{right_operand};
    u32 inner = left_operand.inner();
    auto stage_of = [](u32 first) { return shared_memory() + LEVELS_BYTES + first / DEPTH % 2 * STAGE_BYTES; };
    auto start = [&](u32 first) {
      if (first >= inner) return;
      left.start(stage_of(first), first);
      right.start(stage_of(first) + LeftTile::BYTES, first);
      commit_copies();
    };

    start(0);
    if (right.has_code_runs()) WITH_KIND(right_operand.source.quantized.kind, share_levels<KIND>());
    Sums sums = {};
    for (u32 first = 0; first < inner; first += DEPTH) {
      char* stage = stage_of(first);
      left.finish(stage, first);
      right.finish(stage + LeftTile::BYTES, first);
      wait_for_copies<0>();
      // After this barrier, this stage is complete, and no warp still reads the other one.
      __syncthreads();
      start(first + DEPTH);
      add_step<LeftTile, RightTile>(sums, stage, stage + LeftTile::BYTES, inner - first, out.window);
    }
    __syncthreads();
    write(out, sums);
  }
};

// This suits training, where a decoded weight should meet as many rows as possible.
typedef MmaProduct<128, 128, 64, 2, 4, 69632> LargeTiles;
// This suits decoding, which is bound by fetching weights and so needs many blocks with few steps, and LoRA's ranks.
// Two of its blocks fit in 100 KiB of shared memory.
typedef MmaProduct<16, 32, 256, 1, 2, 49280> DeepTiles;
typedef MmaProduct<64, 64, 64, 4, 2, 32896> GradientTiles;

// As in BLAS, a kernel whose name ends in `t` transposes the weights, and one that ends in `n` does not.
extern "C" __global__ void __launch_bounds__(THREADS) grouped_matmul_mma_large_t(GroupedMatmulArgs op) {
  grouped_matmul<LargeTiles, true>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) grouped_matmul_mma_large_n(GroupedMatmulArgs op) {
  grouped_matmul<LargeTiles, false>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) grouped_matmul_mma_deep_t(GroupedMatmulArgs op) {
  grouped_matmul<DeepTiles, true>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) grouped_matmul_mma_deep_n(GroupedMatmulArgs op) {
  grouped_matmul<DeepTiles, false>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) grouped_weight_grad_mma(GroupedWeightGradArgs op) {
  grouped_weight_grad<GradientTiles>(op);
}
