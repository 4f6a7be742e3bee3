// Tiles of bf16 in shared memory: their swizzled layout, and their copies from and to global memory.
#pragma once
#include "fused_attention.cuh"

// D columns of ROWS tokens, in shared memory.
//
// The tile is cut into panels of 64 columns, or of 32 if D needs that. A panel's rows follow each other, and consist of
// chunks of 16 bytes. Shared memory serves eight chunks at once, if they lie at different places within lines of 128
// bytes. A copy moves eight neighbouring chunks, but `load_matrices` reads the same chunk of eight rows. The swizzle
// suits both: it XORs a chunk's place with the number of its line.
template <int D, int ROWS>
struct Tile {
  static constexpr u32 PANEL_COLS = D % 64 == 0 ? 64 : 32;
  static constexpr u32 ROW_BYTES = 2 * PANEL_COLS, ROW_CHUNKS = ROW_BYTES / 16;
  static constexpr u32 PANEL_BYTES = ROWS * ROW_BYTES, BYTES = 2 * ROWS * D;

  // The tile's offset in shared memory, which is a multiple of 128.
  u32 start;

  // Returns the part of the tile that begins at `row`, which is a multiple of 16.
  __device__ Tile from_row(u32 row) const { return {start + row * ROW_BYTES}; }

  __device__ static constexpr u32 swizzle(u32 offset) { return offset ^ (offset / 128 % ROW_CHUNKS * 16); }

  // Returns the offset of the element at (row, col + lane_col) of the first panel. `col` is a multiple of a power of
  // two that is above `lane_col`, so the XOR adds them.
  __device__ constexpr u32 offset(u32 row, u32 col, u32 lane_col) const {
    return (start + swizzle(row * ROW_BYTES + 2 * lane_col)) ^ (2 * col);
  }

  // Returns the address of the element at (row + lane_row, col + lane_col), where `row` is a multiple of 8. `row` and
  // `col` should be known when compiling. They are added last, so that they become constants in the instructions.
  __device__ char* address(u32 row, u32 col, u32 lane_row, u32 lane_col) const {
    char* of_lane = shared_memory() + offset(lane_row, col % PANEL_COLS, lane_col);
    return of_lane + (row * ROW_BYTES + col / PANEL_COLS * PANEL_BYTES);
  }

  // Copies number the chunks in the order in which they would lie without the swizzle.
  __device__ static constexpr u32 row_of(u32 chunk) { return chunk / ROW_CHUNKS % ROWS; }
  __device__ static constexpr u32 col_of(u32 chunk) {
    return chunk / (ROW_CHUNKS * ROWS) * PANEL_COLS + chunk % ROW_CHUNKS * 8;
  }

  // Calls `move(shared, global, is_present)` for this thread's share of the chunks. The tile stands for the part of
  // `tensor` from column `col` and token `first` on. The tokens from `end` on are absent.
  template <int THREADS, class Move>
  __device__ void for_each_chunk(Tensor tensor, u32 col, u32 first, u32 end, Move move) const {
    static_assert(has_no_bank_conflicts(), "the swizzle leaves bank conflicts");
    // With powers of two, a chunk's row and column are each a thread's part plus a round's part.
    static_assert((THREADS & (THREADS - 1)) == 0 && (ROWS & (ROWS - 1)) == 0);
    static_assert(THREADS >= 64 && BYTES % (16 * THREADS) == 0);
    u32 thread = opaque(threadIdx.x) % THREADS;
    char* shared = shared_memory() + (start + swizzle(16 * thread));
    EACH(round, BYTES / 16 / THREADS) {
      u32 chunk = round * THREADS;
      u32 token = first + row_of(thread) + row_of(chunk);
      char* global = tensor.data + 2 * tensor.index(token, col + col_of(thread));
      move(shared + 16 * chunk, global + 2 * col_of(chunk), token < end);
    }
  }

  // Starts to fill the tile, with zeros for the tokens from `end` on. The whole block must call it.
  template <int THREADS>
  __device__ void start_load(Tensor from, u32 col, u32 first, u32 end) const {
    for_each_chunk<THREADS>(from, col, first, end, [](char* shared, char* global, bool is_present) {
      copy_async(shared, global, is_present);
    });
  }

  // Writes the tile's tokens that are before `end`. The whole block must call it.
  template <int THREADS>
  __device__ void store(Tensor to, u32 col, u32 first, u32 end) const {
    for_each_chunk<THREADS>(to, col, first, end, [](char* shared, char* global, bool is_present) {
      if (is_present) store_words(global, load_words(shared));
    });
  }

  // Tells whether each group of eight chunks that is accessed at once covers all eight places in a line. The layout
  // repeats after eight rows and after a panel, so these groups stand for all.
  __device__ static constexpr bool has_no_bank_conflicts() {
    for (u32 group = 0; group < ROW_CHUNKS; group++) {
      u32 copy_places = 0, matrix_places = 0;
      for (u32 lane = 0; lane < 8; lane++) {
        copy_places |= 1 << (swizzle(16 * (8 * group + lane)) / 16 % 8);
        matrix_places |= 1 << (Tile{0}.offset(lane, group / 2 * 16, group % 2 * 8) / 16 % 8);
      }
      if (copy_places != 0xff || matrix_places != 0xff) return false;
    }
    return true;
  }
};
