// Brings an operand of a grouped product into shared memory as bf16, one step of the inner dimension at a time.
//
// | The operand is | `start` | `finish` |
// |---|---|---|
// | bf16, in whole runs | starts asynchronous copies | |
// | quantized, in whole runs | loads codes and a scale into registers | decodes them |
// | anything else | | loads and converts the values |
#pragma once
#include "expert_product.cuh"

// The neighbouring codes that a thread loads at once. src/cuda/experts/products.rs has the same constant.
constexpr u32 CODE_RUN = 32;

__device__ inline Words to_bf16(Vec8 values) {
  Words pairs;
  EACH(i, 4) pairs.w[i] = bf16_pair(values[2 * i], values[2 * i + 1]);
  return pairs;
}

// A run of a quantized matrix on its way from global to shared memory.
struct CodeRun {
  Words codes[2];
  // These are the fields of a `StoredScale` of any kind.
  float magnitude, mean;
  u32 scale_code;

  template <Quantization KIND>
  __device__ void load(const QuantizedMatrix& matrix, u32 row, u32 col) {
    constexpr int LOADS = CODE_RUN / codes_per_word(KIND) / 4;
    EACH(i, LOADS) codes[i] = load_words(matrix.code_address<KIND>(row, col) + 16 * i);
    StoredScale<KIND> scale = matrix.load_scale<KIND>(row, col);
    magnitude = scale.magnitude;
    mean = scale.mean;
    scale_code = scale.code;
  }

  // Calls `store(col, values)` for each eight values of the run, as bf16. `share_levels` must have been called.
  template <Quantization KIND, class Store>
  __device__ void decode(const QuantizedMatrix& matrix, Store store) const {
    constexpr int PER_WORD = codes_per_word(KIND);
    const float* levels = reinterpret_cast<const float*>(shared_memory());
    float scale = StoredScale<KIND>{magnitude, mean, scale_code}.decode();
    EACH(chunk, int(CODE_RUN) / 8) {
      Vec8 values;
      EACH(i, 8) {
        int word = (8 * chunk + i) / PER_WORD;
        values[i] = level_in<KIND>(codes[word / 4].w[word % 4], i % PER_WORD, levels) * scale;
      }
      // Rounding to the matrix's own type first makes a difference only if that is f16.
      if (matrix.rounding == ROUND_TO_F16) EACH(i, 8) values[i] = matrix.rounded(values[i]);
      store(8 * chunk, to_bf16(values));
    }
  }
};

// One step of an operand: DEPTH of the inner dimension by SIDE of the other, in the orientation in which it is stored.
// What lies outside the operand is zero, up to the next multiple of 16 rows. The rows after those are not written.
//
// The whole block must call `start` and `finish`. A tile is ready after those, a wait for the copies, and a barrier.
template <u32 SIDE, u32 DEPTH, class Of>
struct Tile {
  static constexpr bool ALONG_ROWS = Of::ALONG_ROWS, MAY_BE_QUANTIZED = Of::MAY_BE_QUANTIZED;
  static constexpr u32 ROWS = ALONG_ROWS ? SIDE : DEPTH, COLS = ALONG_ROWS ? DEPTH : SIDE;
  static constexpr u32 BYTES = 2 * ROWS * COLS;
  // A chunk is eight values, which one instruction moves.
  static constexpr u32 ROW_CHUNKS = COLS / 8, ROW_RUNS = COLS / CODE_RUN;
  static_assert(THREADS % ROW_CHUNKS == 0 && ROWS * ROW_CHUNKS % THREADS == 0);
  static_assert(!MAY_BE_QUANTIZED || ROWS * ROW_RUNS == THREADS, "each thread takes one run of codes");

  Of operand;
  CodeRun run = {};

  // Returns the address of the chunk at (row, col). Shared memory serves eight chunks at once, if they lie at different
  // places within lines of 128 bytes. The XOR arranges that for one column of eight rows, as `load_matrices` reads
  // them, and spreads the chunks that neighbouring threads decode.
  __device__ static char* address(char* tile, u32 row, u32 col) {
    u32 swizzle = COLS >= 64 ? (row ^ col / 64) % 8 : row / 2 % 4;
    return tile + 16 * (row * ROW_CHUNKS + (col / 8 ^ swizzle));
  }

  __device__ static u32 padded_rows(Window window) { return (window.rows + 15) / 16 * 16; }

  __device__ bool has_code_runs() const {
    return MAY_BE_QUANTIZED && operand.source.is_quantized && operand.source.has_whole_runs;
  }

  // Starts to fill `tile` with the step that begins at `first` of the inner dimension.
  __device__ void start(char* tile, u32 first) {
    const Source& source = operand.source;
    Window window = operand.step(first, DEPTH);
    if (has_code_runs()) {
      u32 row = threadIdx.x / ROW_RUNS, col = threadIdx.x % ROW_RUNS * CODE_RUN;
      if (row >= window.rows || col >= window.cols) return;
      const QuantizedMatrix& matrix = source.quantized;
      WITH_KIND(matrix.kind, run.load<KIND>(matrix, window.first_row + row, window.first_col + col));
    } else if (source.has_whole_runs) {
      u32 col = threadIdx.x % ROW_CHUNKS * 8;
      EACH(round, int(ROWS * ROW_CHUNKS / THREADS)) {
        u32 row = threadIdx.x / ROW_CHUNKS + round * (THREADS / ROW_CHUNKS);
        const char* from = source.dense.data + 2 * source.dense.index(window.first_row + row, window.first_col + col);
        bool is_present = row < window.rows && col < window.cols;
        if (row < padded_rows(window)) copy_async(address(tile, row, col), from, is_present);
      }
    }
  }

  // Does the rest of what `start` began with the same arguments.
  __device__ void finish(char* tile, u32 first) const {
    const Source& source = operand.source;
    Window window = operand.step(first, DEPTH);
    if (has_code_runs()) {
      u32 row = threadIdx.x / ROW_RUNS, col = threadIdx.x % ROW_RUNS * CODE_RUN;
      auto store = [=](u32 in_run, Words values) { store_words(address(tile, row, col + in_run), values); };
      if (row < window.rows && col < window.cols) {
        WITH_KIND(source.quantized.kind, run.decode<KIND>(source.quantized, store));
      } else if (row < padded_rows(window)) {
        EACH(chunk, int(CODE_RUN) / 8) store(8 * chunk, Words{});
      }
    } else if (!source.has_whole_runs) {
      u32 col = threadIdx.x % ROW_CHUNKS * 8;
#pragma unroll 1
      for (u32 row = threadIdx.x / ROW_CHUNKS; row < padded_rows(window); row += THREADS / ROW_CHUNKS) {
        store_words(address(tile, row, col), to_bf16(window.load<MAY_BE_QUANTIZED>(source, row, col)));
      }
    }
  }

  // Loads the 16 × 16 values from `side` and `depth` on. Words 0 and 2 have the first eight of the side, and words 0
  // and 1 the first eight of the depth. That is a left operand of `multiply_add`, or two right ones.
  __device__ static Words fragment(char* tile, u32 side, u32 depth) {
    u32 lane = threadIdx.x % 32;
    if (ALONG_ROWS) return load_matrices(address(tile, side + lane % 16, depth + lane / 16 * 8));
    return load_matrices_transposed(address(tile, depth + lane / 16 * 8 + lane % 8, side + lane / 8 % 2 * 8));
  }
};
