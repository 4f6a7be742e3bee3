// What the kernels of the grouped products share: their arguments, and how a block finds its part of the work.
//
// A launch has enough blocks for any routing. Each block reads the offsets to learn its expert and its tile of the
// output, and ends at once if there is none for it.
#pragma once
#include "quantized.cuh"

// src/cuda/experts/products.rs has the same constant.
constexpr u32 THREADS = 256;

__device__ inline u32 at_most(u32 value, u32 limit) { return value < limit ? value : limit; }

// An operand in global memory, of any type. src/cuda/experts/products.rs declares the same layout.
struct Source {
  Tensor dense;
  QuantizedMatrix quantized;
  u32 is_quantized;
  // Whether it can be fetched ahead in wide loads: bf16 in runs of 8 columns, or codes in runs of 32.
  u32 has_whole_runs;

  // Loads `count` values of one row, however they are aligned. The rest of the eight are zero.
  template <bool MAY_BE_QUANTIZED>
  __device__ Vec8 load(u32 row, u32 col, int count) const {
    if (!MAY_BE_QUANTIZED || !is_quantized) return dense.load(dense.index(row, col), count);
    Vec8 values = {};
    for (int i = 0; i < count; i++) {
      float value;
      WITH_KIND(quantized.kind, value = quantized.value<KIND>(row, col + i));
      // A variable index would move the values out of their registers.
      EACH(place, 8) values[place] = place == i ? value : values[place];
    }
    return values;
  }
};

// A rectangle of a matrix as it is stored.
struct Window {
  u32 first_row, first_col, rows, cols;

  // Loads the eight values from (row, col) of the window on, with zeros for those outside it.
  template <bool MAY_BE_QUANTIZED>
  __device__ Vec8 load(const Source& source, u32 row, u32 col) const {
    if (row >= rows || col >= cols) return {};
    return source.load<MAY_BE_QUANTIZED>(first_row + row, first_col + col, within(col, cols));
  }
};

// What one block reads of an operand. The product's inner dimension runs along its stored rows, or across them.
template <bool INNER_ALONG_ROWS, bool IS_WEIGHTS = false>
struct Operand {
  static constexpr bool ALONG_ROWS = INNER_ALONG_ROWS, MAY_BE_QUANTIZED = IS_WEIGHTS;

  const Source& source;
  Window window;

  // Returns the part that has at most `depth` of the inner dimension, from `start` on.
  __device__ Window step(u32 start, u32 depth) const {
    u32 len = at_most(inner() - start, depth);
    return ALONG_ROWS ? Window{window.first_row, window.first_col + start, window.rows, len}
                      : Window{window.first_row + start, window.first_col, len, window.cols};
  }

  __device__ u32 inner() const { return ALONG_ROWS ? window.cols : window.rows; }
};

// One block's tile of the output, with what is applied to the sums on their way there.
struct OutputTile {
  Tensor out;
  Window window;
  float scale;
  u32 accumulate;
  // Its `data` is null if there is no bias.
  Tensor bias;
  u32 expert;

  // Takes the eight sums from (row, col) of the tile on. Those outside the output are dropped.
  __device__ void write(u32 row, u32 col, Vec8 sums) const {
    if (row >= window.rows || col >= window.cols) return;
    int count = within(col, window.cols);
    Vec8 biases = bias.data ? bias.load(bias.index(expert, window.first_col + col), count) : Vec8{};
    EACH(i, 8) sums[i] = scale * sums[i] + biases[i];
    out.store_or_add(out.index(window.first_row + row, window.first_col + col), count, sums, accumulate);
  }
};

// src/cuda/experts/products.rs declares the same layout.
struct GroupedMatmulArgs {
  Tensor out, bias;
  Source x, weights;
  const u32* offsets;
  u32 experts, inner, cols;
  // Whether the grid has a slot for each row. See `first_slot`.
  u32 has_slot_per_row;
  u32 accumulate;
  float scale;
};

// Returns the first of an expert's slots. A slot is a row of blocks in the grid, and takes up to HEIGHT sorted rows.
//
// Each expert has one slot more than the multiples of HEIGHT that its rows cross, which is enough for them. When
// decoding, rows are fewer than that many slots. Each row then has a slot, and only every HEIGHT-th of an expert works.
template <u32 HEIGHT>
__device__ inline u32 first_slot(const GroupedMatmulArgs& op, u32 expert) {
  return op.has_slot_per_row ? op.offsets[expert] : op.offsets[expert] / HEIGHT + expert;
}

// Runs `Product::multiply` on this block's tile of x·Wᵀ if TRANSPOSED, and otherwise of x·W.
template <class Product, bool TRANSPOSED>
__device__ inline void grouped_matmul(const GroupedMatmulArgs& op) {
  constexpr u32 HEIGHT = Product::HEIGHT, WIDTH = Product::WIDTH;
  u32 tiles_across = (op.cols + WIDTH - 1) / WIDTH;
  u32 slot = blockIdx.x / tiles_across, first_col = blockIdx.x % tiles_across * WIDTH;

  // This finds the last expert whose slots begin at or before ours.
  u32 expert = 0;
  for (u32 end = op.experts; end - expert > 1;) {
    u32 middle = (expert + end) / 2;
    if (first_slot<HEIGHT>(op, middle) <= slot) {
      expert = middle;
    } else {
      end = middle;
    }
  }
  u32 earlier_rows = (slot - first_slot<HEIGHT>(op, expert)) * (op.has_slot_per_row ? 1 : HEIGHT);
  u32 first_row = op.offsets[expert] + earlier_rows, end_row = op.offsets[expert + 1];
  if (earlier_rows % HEIGHT != 0 || first_row >= end_row) return;

  u32 rows = at_most(end_row - first_row, HEIGHT), cols = at_most(op.cols - first_col, WIDTH);
  Window weights = TRANSPOSED ? Window{expert * op.cols + first_col, 0, cols, op.inner}
                              : Window{expert * op.inner, first_col, op.inner, cols};
  OutputTile out{op.out, {first_row, first_col, rows, cols}, op.scale, op.accumulate, op.bias, expert};
  Operand<true> x{op.x, {first_row, 0, rows, op.inner}};
  Product::multiply(out, x, Operand<TRANSPOSED, true>{op.weights, weights});
}

// src/cuda/experts/products.rs declares the same layout.
struct GroupedWeightGradArgs {
  Tensor grad;
  Source dy, x;
  const u32* offsets;
  u32 outputs, inputs, accumulate;
  float scale;
};

// Runs `Product::multiply` on this block's tile of dyᵀ·x. The grid's second dimension runs over the experts.
template <class Product>
__device__ inline void grouped_weight_grad(const GroupedWeightGradArgs& op) {
  constexpr u32 HEIGHT = Product::HEIGHT, WIDTH = Product::WIDTH;
  u32 expert = blockIdx.y;
  u32 first_row = op.offsets[expert], rows = op.offsets[expert + 1] - first_row;
  if (rows == 0 && op.accumulate) return;
  u32 tiles_across = (op.inputs + WIDTH - 1) / WIDTH;
  u32 top = blockIdx.x / tiles_across * HEIGHT, left = blockIdx.x % tiles_across * WIDTH;
  u32 height = at_most(op.outputs - top, HEIGHT), width = at_most(op.inputs - left, WIDTH);
  OutputTile out{op.grad, {expert * op.outputs + top, left, height, width}, op.scale, op.accumulate, {}, expert};
  Operand<false> dy{op.dy, {first_row, top, rows, height}}, x{op.x, {first_row, left, rows, width}};
  Product::multiply(out, dy, x);
}
