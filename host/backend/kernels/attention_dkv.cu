// The part of fused attention's backward that writes dk and dv. `fused_attention.cuh` has the formulas. Here the scores
// are transposed, with a row for each key.
//
// One warp lacks the registers for k, v, dk and dv, so two warps share each group of keys:
//
//   the warp for dv holds k:   Sᵀ = k·qᵀ      Pᵀ, which it hands over      dv += Pᵀ·dO
//   the warp for dk holds v:   dPᵀ = v·dOᵀ    dSᵀ, from that Pᵀ            dk += dSᵀ·q
//
// Both run the same two products, on different tiles.
#include "attention_mask.cuh"

// What a block needs of STEP queries of one head, in shared memory.
template <int D, int STEP>
struct QueryStage {
  static constexpr u32 TILE_BYTES = Tile<D, STEP>::BYTES, BYTES = 2 * TILE_BYTES + 2 * STEP * sizeof(float);

  u32 start;

  __device__ Tile<D, STEP> q() const { return {start}; }
  __device__ Tile<D, STEP> d_out() const { return {start + TILE_BYTES}; }
  __device__ float* lse() const { return reinterpret_cast<float*>(shared_memory() + (start + 2 * TILE_BYTES)); }
  __device__ float* deltas() const { return lse() + STEP; }
  __device__ QueryStage other() const { return {start ^ BYTES}; }

  // Starts to load the queries from `first` on, as one group of copies. Those from `end` on are all zeros, and so add
  // nothing to dk or dv. The whole block must call it.
  template <int THREADS>
  __device__ void start_load(const Operands& o, u32 head, u32 first, u32 end) const {
    static_assert(2 * STEP <= THREADS && BYTES % 128 == 0);
    q().template start_load<THREADS>(o.q, head * D, first, end);
    d_out().template start_load<THREADS>(o.d_out, head * D, first, end);
    if (threadIdx.x < 2 * STEP) {
      u32 query = first + threadIdx.x % STEP;
      const float* from = threadIdx.x < STEP ? o.lse : o.deltas;
      copy_word_async(lse() + threadIdx.x, from + (u64(query) * o.heads + head), query < end);
    }
    commit_copies();
  }
};

// Each of a block's PAIRS of warps owns ROWS keys of a head of size D, keeps KEPT of their columns in registers, and
// takes STEP queries at a time.
template <int D, int PAIRS, int ROWS, int KEPT, int STEP>
struct Dkv {
  static constexpr u32 THREADS = 64 * PAIRS, TOKENS = PAIRS * ROWS;
  using Stage = QueryStage<D, STEP>;
  using Own = OwnTiles<D, KEPT, TOKENS>;
  using Scores = Sums<ROWS, STEP>;

  // Pᵀ is handed over after the two stages. Before the loop, k and v pass through what follows the first stage.
  static constexpr u32 HANDOVER_START = 2 * Stage::BYTES, HANDOVER_BYTES = ROWS * STEP * sizeof(float);
  static constexpr u32 PASSING_START = Stage::BYTES;
  static constexpr u32 STAYING_START =
      larger(HANDOVER_START + PAIRS * HANDOVER_BYTES, PASSING_START + 2 * Own::PASSING_BYTES);
  static constexpr u32 SHARED_BYTES = STAYING_START + 2 * Own::STAYING_BYTES;

  __device__ static u32 pair_index() { return warp_index() % PAIRS; }

  // Returns where this lane's part of a fragment of Pᵀ is handed over. Neighbouring lanes get neighbouring places.
  __device__ static char* handover(int m, int n) {
    u32 of_lane = HANDOVER_START + pair_index() * HANDOVER_BYTES + lane_index() * sizeof(Words);
    return shared_memory() + of_lane + (m * STEP / 8 + n) * 32 * sizeof(Words);
  }

  // Turns Sᵀ into Pᵀ, and hands that over.
  __device__ static void to_probabilities(Scores& scores, const float* lse, float scale) {
    EACH(c, scores.LANE_COLS) EACH(r, scores.LANE_ROWS) {
      scores.at(r, c) = fast_exp2(scores.at(r, c) * (scale * LOG2_E) - lse[scores.col(c)] * LOG2_E);
    }
    EACH(n, STEP / 8) EACH(m, ROWS / 16) {
      Words probabilities;
      EACH(i, 4) probabilities.w[i] = __float_as_uint(scores.fragments[m][n][i]);
      store_words(handover(m, n), probabilities);
    }
  }

  // Turns dPᵀ into dSᵀ, but for the factor `scale`, which dk gets once at the end.
  __device__ static void to_score_gradients(Scores& d_probs, const float* deltas) {
    EACH(n, STEP / 8) EACH(m, ROWS / 16) {
      Words probabilities = load_words(handover(m, n));
      EACH(i, 4) {
        float& value = d_probs.fragments[m][n][i];
        value = __uint_as_float(probabilities.w[i]) * (value - deltas[d_probs.col(2 * n + i % 2)]);
      }
    }
  }

  __device__ static void run(const Operands& o) {
    u32 kv_head = blockIdx.x;
    // Early keys are seen by the most queries, so their blocks start first.
    u32 first_own = blockIdx.y * TOKENS;
    u32 pair_row = pair_index() * ROWS;
    bool sums_dv = warp_index() < PAIRS;

    Own k_tiles{{PASSING_START}, {STAYING_START}};
    Own v_tiles{{PASSING_START + Own::PASSING_BYTES}, {STAYING_START + Own::STAYING_BYTES}};
    k_tiles.template start_load<THREADS>(o.k, kv_head, first_own, o.tokens);
    v_tiles.template start_load<THREADS>(o.v, kv_head, first_own, o.tokens);
    commit_copies();
    Stage stage{0};
    stage.template start_load<THREADS>(o, kv_head * o.group, first_own, o.tokens);
    u32 end = queries_that_see(o, first_own + TOKENS - 1).end;
    Mask<ROWS, STEP> mask{queries_that_see(o, first_own + pair_row + Mask<ROWS, STEP>::own_row())};
    wait_for_copies<1>();
    __syncthreads();
    LeftOperand<D, KEPT, TOKENS, ROWS> k_or_v(sums_dv ? k_tiles : v_tiles, pair_row);

    // Each tile of queries takes a step for each `member` of the group of heads that share these keys.
    Sums<ROWS, D> sums;
    u32 first = first_own, member = 0;
    do {
      wait_for_copies<0>();
      __syncthreads();  // This stage is whole, and nobody reads the other stage or the last Pᵀ any more.
      member = member + 1 < o.group ? member + 1 : 0;
      u32 next = member == 0 ? first + STEP : first;
      if (next < end) stage.other().template start_load<THREADS>(o, kv_head * o.group + member, next, o.tokens);

      Scores scores = times_transposed(k_or_v, sums_dv ? stage.q() : stage.d_out());
      if (sums_dv) {
        mask.apply(scores, first);
        to_probabilities(scores, stage.lse(), o.scale);
      }
      __syncthreads();  // Pᵀ has been handed over.
      if (!sums_dv) to_score_gradients(scores, stage.deltas());
      add_product(sums, scores, sums_dv ? stage.d_out() : stage.q());
      first = next;
      stage = stage.other();
    } while (first < end);

    EACH(r, sums.LANE_ROWS) sums.scale_row(r, sums_dv ? 1.0f : o.scale);
    Tile<D, TOKENS> dk_tile{0};
    Tile<D, TOKENS> dv_tile{dk_tile.BYTES};
    __syncthreads();
    sums.write_to((sums_dv ? dv_tile : dk_tile).from_row(pair_row));
    __syncthreads();
    dk_tile.template store<THREADS>(o.dk, kv_head * D, first_own, o.tokens);
    dv_tile.template store<THREADS>(o.dv, kv_head * D, first_own, o.tokens);
  }
};

// With heads of 128 and 256, the sums take half of a lane's registers, so a quarter of k and v stays in shared memory.
using Dkv64 = Dkv<64, 2, 32, 64, 64>;
using Dkv96 = Dkv<96, 2, 32, 96, 32>;
using Dkv128 = Dkv<128, 2, 32, 96, 32>;
using Dkv256 = Dkv<256, 4, 16, 192, 32>;

static_assert(has_block<Dkv64>(128, 64, 50176));
static_assert(has_block<Dkv96>(128, 64, 37120));
static_assert(has_block<Dkv128>(128, 64, 49664));
static_assert(has_block<Dkv256>(256, 64, 98560));

extern "C" __global__ void __launch_bounds__(128) attention_dkv_64(Operands o) { Dkv64::run(o); }
extern "C" __global__ void __launch_bounds__(128) attention_dkv_96(Operands o) { Dkv96::run(o); }
extern "C" __global__ void __launch_bounds__(128) attention_dkv_128(Operands o) { Dkv128::run(o); }
extern "C" __global__ void __launch_bounds__(256) attention_dkv_256(Operands o) { Dkv256::run(o); }
