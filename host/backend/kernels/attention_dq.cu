// The part of fused attention's backward that writes dq. `fused_attention.cuh` has the formulas.
#include "attention_key_stream.cuh"

// Each of a block's WARPS owns ROWS queries of a head of size D, and takes STEP keys at a time.
template <int D, int WARPS, int ROWS, int STEP>
struct Dq {
  static constexpr u32 THREADS = 32 * WARPS, TOKENS = WARPS * ROWS;
  using Stream = KeyStream<D, STEP, THREADS>;

  // With heads of 256, q, dO and dq would take all of a lane's registers, so dO stays in shared memory.
  static constexpr bool D_OUT_FITS = D < 256;
  static constexpr int D_OUT_KEPT = D_OUT_FITS ? D : 0;
  // If dO fits, q and dO pass side by side through the second stage and what follows it, before the stream needs that.
  // Otherwise dO takes the place of q, after both stages.
  static constexpr u32 Q_START = (D_OUT_FITS ? 1 : 2) * Stream::STAGE_BYTES;
  static constexpr u32 D_OUT_START = Q_START + (D_OUT_FITS ? Tile<D, TOKENS>::BYTES : 0);
  static constexpr u32 SHARED_BYTES = larger(2 * Stream::STAGE_BYTES, D_OUT_START + Tile<D, TOKENS>::BYTES);

  __device__ static void run(const Operands& o) {
    QueryBlock<TOKENS> block;
    u32 warp_row = warp_index() * ROWS;
    OwnTiles<D, D, TOKENS> q_tiles{{Q_START}, {}};
    OwnTiles<D, D_OUT_KEPT, TOKENS> d_out_tiles{{D_OUT_START}, {D_OUT_START}};
    q_tiles.template start_load<THREADS>(o.q, block.head, block.first, o.tokens);
    if (D_OUT_FITS) d_out_tiles.template start_load<THREADS>(o.d_out, block.head, block.first, o.tokens);
    commit_copies();
    Stream stream(o, block);
    Mask<ROWS, STEP> mask{keys_seen_by(o, block.first + warp_row + Mask<ROWS, STEP>::own_row())};

    Sums<ROWS, D> dq;
    float lse[ROWS / 8], deltas[ROWS / 8];
    EACH(r, dq.LANE_ROWS) {
      u64 at = u64(smaller(block.first + warp_row + dq.row(r), o.tokens - 1)) * o.heads + block.head;
      lse[r] = o.lse[at] * LOG2_E;
      deltas[r] = o.deltas[at];
    }

    wait_for_copies<1>();
    __syncthreads();
    LeftOperand<D, D, TOKENS, ROWS> q(q_tiles, warp_row);
    if (!D_OUT_FITS) {
      __syncthreads();
      d_out_tiles.template start_load<THREADS>(o.d_out, block.head, block.first, o.tokens);
      commit_copies();
    }
    LeftOperand<D, D_OUT_KEPT, TOKENS, ROWS> d_out(d_out_tiles, warp_row);

    do {
      stream.begin_step(o);
      if (mask.hides_all(stream.first)) continue;
      Sums<ROWS, STEP> scores = times_transposed(q, stream.keys());
      mask.apply(scores, stream.first);
      Sums<ROWS, STEP> d_probs = times_transposed(d_out, stream.values());
      // The scores become dS, but for the factor `scale`, which dq gets once at the end.
      EACH(c, scores.LANE_COLS) EACH(r, scores.LANE_ROWS) {
        float probability = fast_exp2(scores.at(r, c) * (o.scale * LOG2_E) - lse[r]);
        scores.at(r, c) = probability * (d_probs.at(r, c) - deltas[r]);
      }
      add_product(dq, scores, stream.keys());
    } while (stream.advance());

    EACH(r, dq.LANE_ROWS) dq.scale_row(r, o.scale);
    Tile<D, TOKENS> tile{0};
    __syncthreads();
    dq.write_to(tile.from_row(warp_row));
    __syncthreads();
    tile.template store<THREADS>(o.dq, block.head * D, block.first, o.tokens);
  }
};

// A warp holds both q and dO, so only heads of 64 leave it the registers for 32 queries.
using Dq64 = Dq<64, 4, 32, 32>;
using Dq96 = Dq<96, 8, 16, 64>;
using Dq128 = Dq<128, 8, 16, 64>;
using Dq256 = Dq<256, 8, 16, 16>;

static_assert(has_block<Dq64>(128, 128, 40960));
static_assert(has_block<Dq96>(256, 128, 73728));
static_assert(has_block<Dq128>(256, 128, 98304));
static_assert(has_block<Dq256>(256, 128, 98304));

extern "C" __global__ void __launch_bounds__(128) attention_dq_64(Operands o) { Dq64::run(o); }
extern "C" __global__ void __launch_bounds__(256) attention_dq_96(Operands o) { Dq96::run(o); }
extern "C" __global__ void __launch_bounds__(256) attention_dq_128(Operands o) { Dq128::run(o); }
extern "C" __global__ void __launch_bounds__(256) attention_dq_256(Operands o) { Dq256::run(o); }
