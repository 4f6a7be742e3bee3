// One warp's matrix products on the tensor cores. The right operand is always a tile in shared memory.
#pragma once
#include "attention_tile.cuh"

// A warp's ROWS × COLS sums in registers, laid out as `multiply_add` leaves them. A lane has parts of ROWS / 8 rows,
// which it shares with the three other lanes of its quad.
template <int ROWS, int COLS>
struct Sums {
  static constexpr int LANE_ROWS = ROWS / 8, LANE_COLS = COLS / 4;

  float fragments[ROWS / 16][COLS / 8][4] = {};

  // Returns the lane's value at `row(r)` and `col(c)`.
  __device__ float& at(int r, int c) { return fragments[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  __device__ static u32 row(int r) { return 8 * r + lane_index() / 4; }
  __device__ static u32 col(int c) { return c / 2 * 8 + c % 2 + lane_index() % 4 * 2; }

  __device__ void scale_row(int r, float factor) { EACH(c, LANE_COLS) at(r, c) *= factor; }

  // Rounds the sums to bf16, and writes them to the first rows of `tile`.
  template <class To>
  __device__ void write_to(To tile) {
    EACH(r, LANE_ROWS) EACH(n, COLS / 8) {
      *reinterpret_cast<u32*>(tile.address(8 * r, 8 * n, row(0), col(0))) = bf16_pair(at(r, 2 * n), at(r, 2 * n + 1));
    }
  }
};

// Where the TOKENS that a block owns lie in shared memory, for one head of size D. The first KEPT columns only pass
// through on their way to registers. The others, for which there are no registers left, stay.
template <int D, int KEPT, int TOKENS>
struct OwnTiles {
  static constexpr u32 PASSING_BYTES = Tile<KEPT, TOKENS>::BYTES, STAYING_BYTES = Tile<D - KEPT, TOKENS>::BYTES;

  Tile<KEPT, TOKENS> passing;
  Tile<D - KEPT, TOKENS> staying;

  // Starts to load the tokens from `first` on. The whole block must call it.
  template <int THREADS>
  __device__ void start_load(Tensor from, u32 head, u32 first, u32 end) const {
    passing.template start_load<THREADS>(from, head * D, first, end);
    staying.template start_load<THREADS>(from, head * D + KEPT, first, end);
  }
};

// A warp's ROWS of those tokens, as the left operand of its products.
template <int D, int KEPT, int TOKENS, int ROWS>
struct LeftOperand {
  Words kept[ROWS / 16][larger(KEPT / 16, 1)];
  Tile<D - KEPT, TOKENS> staying;

  // Reads the passing tile, which may be overwritten after the next barrier.
  __device__ LeftOperand(OwnTiles<D, KEPT, TOKENS> tiles, u32 first_row) : staying(tiles.staying.from_row(first_row)) {
    EACH(m, ROWS / 16) EACH(k, KEPT / 16) kept[m][k] = load(tiles.passing.from_row(first_row), m, k);
  }

  // Returns the 16 × 16 values from row 16·m and column 16·k on.
  __device__ Words fragment(int m, int k) const { return k < KEPT / 16 ? kept[m][k] : load(staying, m, k - KEPT / 16); }

 private:
  template <class From>
  __device__ static Words load(From tile, int m, int k) {
    return load_matrices(tile.address(16 * m, 16 * k, lane_index() % 16, lane_index() / 16 * 8));
  }
};

// Returns left[ROWS × D] · right[COLS × D]ᵀ.
template <int D, int KEPT, int TOKENS, int ROWS, int COLS>
__device__ inline Sums<ROWS, COLS> times_transposed(const LeftOperand<D, KEPT, TOKENS, ROWS>& left,
                                                    Tile<D, COLS> right) {
  u32 lane = opaque(threadIdx.x) % 32;
  Sums<ROWS, COLS> sums;
  EACH(k, D / 16) {
    Words a[ROWS / 16];
    EACH(m, ROWS / 16) a[m] = left.fragment(m, k);
    EACH(n, COLS / 16) {
      Words b = load_matrices(right.address(16 * n, 16 * k, lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8));
      EACH(m, ROWS / 16) {
        multiply_add(sums.fragments[m][2 * n], a[m], b.w[0], b.w[1]);
        multiply_add(sums.fragments[m][2 * n + 1], a[m], b.w[2], b.w[3]);
      }
    }
  }
  return sums;
}

// Computes sums += left[ROWS × INNER] · right[INNER × D], with `left` rounded to bf16. Two neighbouring fragments of
// sums are laid out like one fragment of a left operand, so `left` never leaves its registers.
template <int ROWS, int D, int INNER>
__device__ inline void add_product(Sums<ROWS, D>& sums, Sums<ROWS, INNER>& left, Tile<D, INNER> right) {
  u32 lane = lane_index();
  EACH(k, INNER / 16) {
    Words a[ROWS / 16];
    EACH(m, ROWS / 16) EACH(i, 4) {
      int r = 2 * m + i % 2, c = 4 * k + i / 2 * 2;
      a[m].w[i] = bf16_pair(left.at(r, c), left.at(r, c + 1));
    }
    EACH(n, D / 16) {
      Words b = load_matrices_transposed(right.address(16 * k, 16 * n, lane % 16, lane / 16 * 8));
      EACH(m, ROWS / 16) {
        multiply_add(sums.fragments[m][2 * n], a[m], b.w[0], b.w[1]);
        multiply_add(sums.fragments[m][2 * n + 1], a[m], b.w[2], b.w[3]);
      }
    }
  }
}
