// Which tokens see which. Causality, packed rows and a sliding window together leave each query one range of keys,
// and each key one range of queries.
#pragma once
#include "attention_products.cuh"

// The tokens from `first` up to but excluding `end`.
struct Range {
  u32 first, end;
};

// Returns the keys that `query` sees. A query past the last token, which only fills up a block, sees what that does.
__device__ inline Range keys_seen_by(const Operands& o, u32 query) {
  query = smaller(query, o.tokens - 1);
  return {first_key(o.positions, query, o.window), query + 1};
}

// Returns the queries that see `key`. A key past the last token counts as the last.
//
// It bisects for the end of the key's row. A probe that lands in a later row moves on to that row's start, so the
// number of rounds grows with the logarithm of the number of rows, and not of tokens.
__device__ inline Range queries_that_see(const Operands& o, u32 key) {
  key = smaller(key, o.tokens - 1);
  auto is_in_row = [&](u32 token) { return o.positions[token] >= token - key; };
  u32 known = key, end = key + smaller(o.window, o.tokens - key);
  while (!is_in_row(end - 1)) {
    end = end - 1 - o.positions[end - 1];
    u32 middle = known + (end - known) / 2;
    if (is_in_row(middle)) {
      known = middle;
    } else {
      end = middle - o.positions[middle];
    }
  }
  return {key, end};
}

// The mask of a warp's ROWS rows of scores, in tiles of COLS columns. The whole warp must call its methods.
template <int ROWS, int COLS>
struct Mask {
  // The columns that are visible in the row whose number is `own_row()`.
  Range visible;

  __device__ static u32 own_row() { return threadIdx.x % ROWS; }

  // Tells whether nothing is visible in the tile whose first column is `first`.
  __device__ bool hides_all(u32 first) const { return !any_lane(first < visible.end && first + COLS > visible.first); }

  // Sets the hidden scores of that tile to -∞. A tile that is not on an edge of the mask costs only the test.
  __device__ void apply(Sums<ROWS, COLS>& scores, u32 first) const {
    if (!any_lane(first < visible.first || first + COLS > visible.end)) return;
    EACH(r, scores.LANE_ROWS) {
      u32 row_first = shuffle(visible.first, scores.row(r));
      u32 row_len = shuffle(visible.end, scores.row(r)) - row_first;
      // A column before `row_first` wraps around, so one comparison tests both ends.
      EACH(c, scores.LANE_COLS) if (first + scores.col(c) - row_first >= row_len) scores.at(r, c) = MINUS_INFINITY;
    }
  }
};
