// The forward of fused attention, which writes O and lse. `fused_attention.cuh` has the formulas.
#include "attention_key_stream.cuh"

// The softmaxes of a warp's ROWS queries over the keys so far. Exponentials are taken relative to a reference score.
template <int ROWS>
struct OnlineSoftmax {
  static constexpr int LANE_ROWS = ROWS / 8;
  // The references move up to the highest scores only once a score is this far above its own, in base 2. Most steps
  // then need not rescale their sums. Exponentials stay below 16, and a score that dwarfs the rest gives exactly 1.
  static constexpr float SLACK = 4.0f;
  // The reference of a query that has seen no key yet. It is finite, because -∞ minus -∞ would be NaN.
  static constexpr float LOWEST = -3e38f;

  float references[LANE_ROWS];
  // This lane's part of each denominator.
  float totals[LANE_ROWS];

  __device__ OnlineSoftmax() {
    EACH(r, LANE_ROWS) {
      references[r] = LOWEST;
      totals[r] = 0.0f;
    }
  }

  // Turns `scores` into exponentials, and rescales `out` if the references move. `scale` takes a score to base 2.
  template <int STEP, int D>
  __device__ void absorb(Sums<ROWS, STEP>& scores, float scale, Sums<ROWS, D>& out) {
    float highest[LANE_ROWS];
    bool is_too_high = false;
    EACH(r, LANE_ROWS) {
      highest[r] = scores.at(r, 0);
      EACH(c, scores.LANE_COLS - 1) highest[r] = fmaxf(highest[r], scores.at(r, c + 1));
      is_too_high |= highest[r] * scale - references[r] > SLACK;
    }
    if (any_lane(is_too_high)) {
      EACH(r, LANE_ROWS) {
        float reference = fmaxf(references[r], warp_max(highest[r], 4) * scale);
        float rescale = fast_exp2(references[r] - reference);
        references[r] = reference;
        totals[r] *= rescale;
        out.scale_row(r, rescale);
      }
    }
    EACH(c, scores.LANE_COLS) EACH(r, LANE_ROWS) {
      scores.at(r, c) = fast_exp2(scores.at(r, c) * scale - references[r]);
      totals[r] += scores.at(r, c);
    }
  }
};

// Each of a block's WARPS owns ROWS queries of a head of size D, keeps KEPT of their columns in registers, and takes
// STEP keys at a time.
template <int D, int WARPS, int ROWS, int KEPT, int STEP>
struct Forward {
  static constexpr u32 THREADS = 32 * WARPS, TOKENS = WARPS * ROWS;
  using Stream = KeyStream<D, STEP, THREADS>;
  using Own = OwnTiles<D, KEPT, TOKENS>;

  // The queries pass through the second stage before the stream needs it.
  static constexpr u32 PASSING_START = Stream::STAGE_BYTES;
  static constexpr u32 STAYING_START = PASSING_START + larger(Stream::STAGE_BYTES, Own::PASSING_BYTES);
  static constexpr u32 SHARED_BYTES = STAYING_START + Own::STAYING_BYTES;

  __device__ static void run(const Operands& o) {
    QueryBlock<TOKENS> block;
    u32 warp_row = warp_index() * ROWS;
    Own q_tiles{{PASSING_START}, {STAYING_START}};
    q_tiles.template start_load<THREADS>(o.q, block.head, block.first, o.tokens);
    commit_copies();
    Stream stream(o, block);
    Mask<ROWS, STEP> mask{keys_seen_by(o, block.first + warp_row + Mask<ROWS, STEP>::own_row())};
    wait_for_copies<1>();
    __syncthreads();
    LeftOperand<D, KEPT, TOKENS, ROWS> q(q_tiles, warp_row);

    OnlineSoftmax<ROWS> softmax;
    Sums<ROWS, D> out;
    do {
      stream.begin_step(o);
      if (mask.hides_all(stream.first)) continue;
      Sums<ROWS, STEP> scores = times_transposed(q, stream.keys());
      mask.apply(scores, stream.first);
      softmax.absorb(scores, o.scale * LOG2_E, out);
      add_product(out, scores, stream.values());
    } while (stream.advance());

    EACH(r, out.LANE_ROWS) {
      float total = warp_sum(softmax.totals[r], 4);
      out.scale_row(r, __fdividef(1.0f, total));
      u32 query = block.first + warp_row + out.row(r);
      if (query < o.tokens && lane_index() % 4 == 0) {
        o.lse[u64(query) * o.heads + block.head] = (softmax.references[r] + __log2f(total)) * LN_2;
      }
    }

    // O leaves through shared memory, so that global memory gets whole chunks of neighbouring columns.
    Tile<D, TOKENS> tile{0};
    __syncthreads();
    out.write_to(tile.from_row(warp_row));
    __syncthreads();
    tile.template store<THREADS>(o.out, block.head * D, block.first, o.tokens);
  }
};

// A warp with 32 queries reads each key and value half as often as two warps with 16. With heads of 128 and 256, the
// sums take half of a lane's registers, so a quarter of q stays in shared memory.
using Forward64 = Forward<64, 4, 32, 64, 64>;
using Forward96 = Forward<96, 4, 32, 96, 32>;
using Forward128 = Forward<128, 4, 32, 96, 32>;
using Forward256 = Forward<256, 8, 16, 192, 32>;

static_assert(has_block<Forward64>(128, 128, 32768));
static_assert(has_block<Forward96>(128, 128, 36864));
static_assert(has_block<Forward128>(128, 128, 49152));
static_assert(has_block<Forward256>(256, 128, 98304));

extern "C" __global__ void __launch_bounds__(128) attention_64(Operands o) { Forward64::run(o); }
extern "C" __global__ void __launch_bounds__(128) attention_96(Operands o) { Forward96::run(o); }
extern "C" __global__ void __launch_bounds__(128) attention_128(Operands o) { Forward128::run(o); }
extern "C" __global__ void __launch_bounds__(256) attention_256(Operands o) { Forward256::run(o); }
