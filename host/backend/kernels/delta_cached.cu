// The gated delta rule from cached states, a token at a time. src/delta.rs has the formulas.
#include "delta_rule.cuh"

// The threads in a block. Each of the SHARERS lanes that share a column of the state holds ROWS of its values.
constexpr u32 THREADS = 128;
constexpr u32 SHARERS = 4;
constexpr int ROWS = MAX_DIM / SHARERS;
constexpr u32 COLS = THREADS / SHARERS;

// One token's normalized q and k, padded with zeros.
struct TokenTiles {
  float q[MAX_DIM], k[MAX_DIM];
};

// A block takes one run of tokens and COLS columns of one head's state, which stay in registers. The blocks go across
// the runs and their parts of a state, and down the heads.
extern "C" __global__ void __launch_bounds__(THREADS) delta_cached(DeltaRule rule, const u32* runs, float* states,
                                                                   Tensor out) {
  TokenTiles& tiles = *reinterpret_cast<TokenTiles*>(shared_memory());
  u32 parts = (rule.value_dim + COLS - 1) / COLS;
  const u32* run = runs + 3 * (blockIdx.x / parts);
  u32 head = blockIdx.y, key_head = head / rule.heads_per_key();
  u32 col = blockIdx.x % parts * COLS + threadIdx.x / SHARERS, first_row = threadIdx.x % SHARERS;
  bool has_col = col < rule.value_dim;
  // This thread holds every SHARERS-th row from `first_row` on, up to `end_row`.
  u32 end_row = has_col ? rule.key_dim : 0;
  float* column = states + (u64(run[2]) * rule.value_heads + head) * rule.key_dim * rule.value_dim + col;

  float state[ROWS];
  EACH(i, ROWS) {
    u32 row = first_row + i * SHARERS;
    state[i] = row < end_row ? column[row * rule.value_dim] : 0.0f;
  }

  for (u32 token = run[0]; token < run[1]; token++) {
    if (u32 warp = threadIdx.x / 32; warp < 2) {
      bool is_query = warp == 0;
      u32 first_col = is_query ? rule.query_col(key_head) : rule.key_col(key_head);
      HeadVector x(rule.qkv, rule.qkv.index(token, first_col), rule.key_dim);
      x.times(x.inverse_norm() * (is_query ? rule.query_length() : 1.0f)).store(is_query ? tiles.q : tiles.k, MAX_DIM);
    }
    float decay = rule.decay(token, head), beta = sigmoid(rule.b(token, head));
    float v = has_col ? rule.qkv.get(rule.qkv.index(token, rule.value_col(head) + col)) : 0.0f;
    __syncthreads();

    float recalled = 0.0f;
    EACH(i, ROWS) if (i * SHARERS < rule.key_dim) recalled += tiles.k[first_row + i * SHARERS] * state[i];
    float update = beta * (v - decay * warp_sum(recalled, SHARERS));
    float o = 0.0f;
    EACH(i, ROWS) if (i * SHARERS < rule.key_dim) {
      state[i] = decay * state[i] + tiles.k[first_row + i * SHARERS] * update;
      o += tiles.q[first_row + i * SHARERS] * state[i];
    }
    o = warp_sum(o, SHARERS);
    if (has_col && first_row == 0) out.set(out.index(token, head * rule.value_dim + col), o);
    __syncthreads();
  }

  EACH(i, ROWS) {
    u32 row = first_row + i * SHARERS;
    if (row < end_row) column[row * rule.value_dim] = state[i];
  }
}
