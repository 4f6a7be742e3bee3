// The part of the gated delta rule that goes from chunk to chunk: it carries a state forward through a span, or the
// state's gradient back. src/delta.rs has the formulas. Both directions take three products for each chunk:
//
//                forward                           backward
//   right side   β ∘ V - β ∘ entering ∘ K·S        Pᵀ·dO + leaving ∘ K·dS'
//   solution     U = T·(right side)                dR = Tᵀ·(right side)
//   next state   through · S + Kᵀ·(leaving ∘ U)    through · dS' + Qᵀ·(entering ∘ dO) - Kᵀ·(β ∘ entering ∘ dR)
//
// A state's columns do not depend on each other. So a block takes COLS of one head's columns, a lane takes one of them,
// and each warp takes some rows of every product.
#include "delta_span.cuh"

constexpr u32 COLS = 32;
constexpr int TOKENS_PER_WARP = CHUNK / WARPS;
constexpr int STATE_ROWS_PER_WARP = MAX_DIM / WARPS;

struct CarryTiles {
  float keys[CHUNK][MAX_DIM];
  float inverse[CHUNK][CHUNK];
  float state[MAX_DIM][COLS];
  float right_side[CHUNK][COLS];
  // The solution, weighted as the next state needs it.
  float written[CHUNK][COLS];
};

// Adds to this lane's column of the rows of a·b from `first_row` on. `depth` is rounded up to a multiple of four.
template <int ROWS, u32 WIDTH>
__device__ inline void add_product(float (&sums)[ROWS], const float (*a)[WIDTH], const float (*b)[COLS], u32 first_row,
                                   u32 depth) {
  for (u32 inner = 0; inner < depth; inner += 4) {
    float right[4];
    EACH(i, 4) right[i] = b[inner + i][threadIdx.x % 32];
    EACH(row, ROWS) {
      Words left = load_words(&a[first_row + row][inner]);
      EACH(i, 4) sums[row] += __uint_as_float(left.w[i]) * right[i];
    }
  }
}

// Works like `add_product`, but for aᵀ·b, and with any `depth`.
template <int ROWS, u32 WIDTH>
__device__ inline void add_transposed_product(float (&sums)[ROWS], const float (*a)[WIDTH], const float (*b)[COLS],
                                              u32 first_row, u32 depth) {
  for (u32 inner = 0; inner < depth; inner++) {
    float right = b[inner][threadIdx.x % 32];
    EACH(four, ROWS / 4) {
      Words left = load_words(&a[inner][first_row + 4 * four]);
      EACH(i, 4) sums[4 * four + i] += __uint_as_float(left.w[i]) * right;
    }
  }
}

// Starts to copy a chunk's K and T to shared memory. K is padded with zeros up to a whole warp's rows of the state.
__device__ inline void fetch_chunk(const Span& span, u64 item, CarryTiles& tiles) {
  u32 lane = threadIdx.x % 32, dim = span.rule.key_dim;
  u32 padded_dim = (dim + STATE_ROWS_PER_WARP - 1) / STATE_ROWS_PER_WARP * STATE_ROWS_PER_WARP;
  for (u32 t = threadIdx.x / 32; t < CHUNK; t += WARPS) {
    const float* key = lower_row(span.qk, item, t, dim);
    for (u32 col = lane; col < padded_dim; col += 32) {
      copy_word_async(&tiles.keys[t][col], key + (col < dim ? col : 0), col < dim);
    }
    const float* inverse = lower_row(span.mixing, item, t, CHUNK);
    for (u32 s = lane; s < CHUNK; s += 32) copy_word_async(&tiles.inverse[t][s], inverse + s);
  }
  commit_copies();
}

// Carries the state `first` through the span, and writes the result to `last`. Both hold the states of all heads. A
// null `first` means zeros, and a null `last` is not written. The blocks go across the columns, and down the heads.
//
// Forward, it turns β ∘ V in `updates` into U, and writes each chunk's S to `states`. Backward, it expects Pᵀ·dO in
// `temporary`, and writes dR to `d_read`. It expects Qᵀ·(entering ∘ dO) in `d_states`, and replaces that with dS'.
extern "C" __global__ void __launch_bounds__(THREADS) delta_carry(Span span, const float* first, float* last,
                                                                  u32 is_backward) {
  CarryTiles& tiles = *reinterpret_cast<CarryTiles*>(shared_memory());
  u32 key_dim = span.rule.key_dim, value_dim = span.rule.value_dim, state_len = key_dim * value_dim;
  u32 head = blockIdx.y, lane = threadIdx.x % 32, col = blockIdx.x * COLS + lane;
  u32 first_token = threadIdx.x / 32 * TOKENS_PER_WARP, first_row = threadIdx.x / 32 * STATE_ROWS_PER_WARP;
  bool has_col = col < value_dim, has_rows = first_row < key_dim;
  // This thread holds `own_rows` values of the state, in one column from `own_start` on.
  int own_rows = has_col ? int(key_dim) - int(first_row) : 0;
  u32 own_start = first_row * value_dim + col;

  float state[STATE_ROWS_PER_WARP];
  EACH(i, STATE_ROWS_PER_WARP) {
    state[i] = first && i < own_rows ? first[u64(head) * state_len + own_start + i * value_dim] : 0.0f;
  }

  u32 chunks = (span.len + CHUNK - 1) / CHUNK;
  for (u32 done = 0; done < chunks; done++) {
    u32 chunk = is_backward ? chunks - 1 - done : done, len = span.chunk_len(chunk);
    u64 item = span.item(chunk, head);
    const Gate* gates = span.gates + item * CHUNK;
    fetch_chunk(span, item, tiles);

    float* kept = (is_backward ? span.d_states : span.states) + item * state_len + own_start;
    float through = gates[CHUNK - 1].entering;
    if (has_rows) {
      EACH(i, STATE_ROWS_PER_WARP) {
        tiles.state[first_row + i][lane] = state[i];
        float from_outputs = is_backward && i < own_rows ? kept[i * value_dim] : 0.0f;
        if (i < own_rows) kept[i * value_dim] = state[i];
        state[i] = through * state[i] + from_outputs;
      }
    }
    wait_for_copies<0>();
    __syncthreads();

    float recalled[TOKENS_PER_WARP] = {};
    if (first_token < len) add_product(recalled, tiles.keys, tiles.state, first_token, key_dim);
    const float* given = token_row(is_backward ? span.temporary : span.updates, item, first_token, value_dim) + col;
    EACH(i, TOKENS_PER_WARP) {
      Gate gate = gates[first_token + i];
      float weight = is_backward ? gate.leaving : -gate.beta * gate.entering;
      tiles.right_side[first_token + i][lane] = has_col ? given[i * value_dim] + weight * recalled[i] : 0.0f;
    }
    __syncthreads();

    float solution[TOKENS_PER_WARP] = {};
    if (first_token < len) {
      if (is_backward) {
        add_transposed_product(solution, tiles.inverse, tiles.right_side, first_token, len);
      } else {
        add_product(solution, tiles.inverse, tiles.right_side, first_token, first_token + TOKENS_PER_WARP);
      }
    }
    float* solved = is_backward ? lower_row(span.d_read, item, first_token, value_dim)
                                : token_row(span.updates, item, first_token, value_dim);
    EACH(i, TOKENS_PER_WARP) {
      Gate gate = gates[first_token + i];
      tiles.written[first_token + i][lane] = (is_backward ? -gate.beta * gate.entering : gate.leaving) * solution[i];
      if (has_col) solved[i * value_dim + col] = solution[i];
    }
    __syncthreads();

    if (has_rows) add_transposed_product(state, tiles.keys, tiles.written, first_row, len);
    __syncthreads();
  }

  EACH(i, STATE_ROWS_PER_WARP) {
    if (last && i < own_rows) last[u64(head) * state_len + own_start + i * value_dim] = state[i];
  }
}
