// Attention of each sequence's newest token over the KV cache, split by keys (flash-decoding). src/decoding.rs says
// what it computes.
//
// A block takes one split of one sequence's keys, for the query heads that share a KV head. So it reads each key and
// value once, straight into registers. If a sequence has several splits, `combine_splits` merges them in order. The
// splits depend only on the sequence's own length, so its result does not depend on the other sequences.
#include "tensor.cuh"

// src/cuda/cached_attention.rs has the same constants.
constexpr u32 WARPS = 4, THREADS = 32 * WARPS, MIN_SPLIT_KEYS = 256, MAX_SPLITS = 32;

// A running maximum starts here and not at minus infinity, so that the difference of two is never a NaN.
constexpr float LOWEST = -3e38f;

// src/cuda/cached_attention.rs declares the same layout.
struct CachedAttentionArgs {
  // The `data` of `new_keys` and `new_values` is null if there is nothing to append.
  Tensor q, new_keys, new_values, keys, values, out;
  const u32* spans;
  // The partial results of the splits, as [sequence][split][head].
  float* partials;
  // One more score for each head, or null.
  const float* sinks;
  u32 heads, kv_heads, dim, window;
  // The most splits that any sequence has.
  u32 splits;
  // The factor that turns q·k into a power of two: log₂(e) · scale.
  float scale_log2;
};

// The tokens that one sequence's query sees, numbered from zero.
struct Context {
  u32 len, in_prompt, first_prompt_slot, first_generated_slot;

  __device__ Context(const CachedAttentionArgs& op, u32 sequence) {
    const u32* span = op.spans + 4 * sequence;
    u32 prompt_len = span[1] - span[0];
    u32 generated_len = span[3] - span[2];
    len = prompt_len + generated_len < op.window ? prompt_len + generated_len : op.window;
    in_prompt = len > generated_len ? len - generated_len : 0;
    first_prompt_slot = span[1] - in_prompt;
    first_generated_slot = span[3] - (len - in_prompt);
  }

  __device__ u32 slot(u32 token) const {
    return token < in_prompt ? first_prompt_slot + token : first_generated_slot + token - in_prompt;
  }

  // Returns the number of keys in a split. It is a multiple of 64, which the warps share evenly.
  __device__ u32 split_keys() const {
    u32 keys = (len + 64 * MAX_SPLITS - 1) / (64 * MAX_SPLITS) * 64;
    return keys > MIN_SPLIT_KEYS ? keys : MIN_SPLIT_KEYS;
  }

  __device__ u32 splits() const { return (len + split_keys() - 1) / split_keys(); }
};

// What one block works on. A group of more than `max_heads` query heads takes several neighbouring blocks.
struct Task {
  Context context;
  u32 sequence, split, first_head, heads;
  // The first column of the KV head.
  u32 kv_col;
  // The split's tokens. There are none if the sequence has fewer splits than the grid.
  u32 start, end;

  __device__ Task(const CachedAttentionArgs& op, u32 max_heads) : context(op, blockIdx.y), sequence(blockIdx.y) {
    u32 group = op.heads / op.kv_heads;
    u32 blocks_per_group = (group + max_heads - 1) / max_heads;
    u32 earlier_heads = blockIdx.x % blocks_per_group * max_heads;
    u32 kv_head = blockIdx.x / blocks_per_group % op.kv_heads;
    split = blockIdx.x / blocks_per_group / op.kv_heads;
    first_head = kv_head * group + earlier_heads;
    heads = group - earlier_heads < max_heads ? group - earlier_heads : max_heads;
    kv_col = kv_head * op.dim;
    start = split * context.split_keys();
    end = start + context.split_keys() < context.len ? start + context.split_keys() : context.len;
  }

  // Returns the index in the cache of a token's key or value. A token past the end stands for the split's last, so that
  // loading it is harmless.
  __device__ u64 cache_index(const Tensor& cache, u32 token) const {
    return cache.index(context.slot(token < end ? token : end - 1), kv_col);
  }

  // Loads eight values of one of the block's queries. They are zero past the last head and the last column.
  __device__ Vec8 load_query(const CachedAttentionArgs& op, u32 head, u32 col) const {
    int count = head < heads && col < op.dim ? within(col, op.dim) : 0;
    return op.q.load(op.q.index(sequence, (first_head + head) * op.dim + col), count);
  }
};

// Stores the newest token's key and value, if they are in this block's split. No block with another split or another KV
// head reads them. The blocks of one large group each store the same values.
__device__ inline void append_to_cache(const CachedAttentionArgs& op, const Task& task) {
  if (!op.new_keys.data || task.end < task.context.len) return;
  u32 slot = task.context.slot(task.end - 1);
  for (u32 col = task.kv_col + threadIdx.x; col < task.kv_col + op.dim; col += THREADS) {
    float key = op.new_keys.get(op.new_keys.index(task.sequence, col));
    float value = op.new_values.get(op.new_values.index(task.sequence, col));
    op.keys.set(op.keys.index(slot, col), key);
    op.values.set(op.values.index(slot, col), value);
  }
  __syncthreads();
}

// A partial result is one head's softmax over some of the keys. It is stored as the highest score, the total of the
// weights 2^(score - highest), and then the weighted sum of the values.
constexpr u32 HIGHEST = 0, TOTAL = 1, SUMS = 2;

// One column of a partial result.
struct Merged {
  float highest, total, sum;

  // Returns the output of a result that covers all of the keys. A sink far above every score makes it zero.
  __device__ float output(const CachedAttentionArgs& op, u32 head) const {
    constexpr float LOG2_E = 1.44269504f;
    return sum / (op.sinks ? total + fast_exp2(op.sinks[head] * LOG2_E - highest) : total);
  }
};

// Merges one column of `count` partial results, which lie `stride` floats apart, in order.
__device__ inline Merged merge(const float* partials, u32 count, u32 stride, u32 col) {
  Merged merged{LOWEST, 0.0f, 0.0f};
  for (u32 i = 0; i < count; i++) merged.highest = fmaxf(merged.highest, partials[i * stride + HIGHEST]);
  for (u32 i = 0; i < count; i++) {
    const float* partial = partials + i * stride;
    float share = fast_exp2(partial[HIGHEST] - merged.highest);
    merged.total += share * partial[TOTAL];
    merged.sum += share * partial[SUMS + col];
  }
  return merged;
}

__device__ inline float* partial_of_split(const CachedAttentionArgs& op, u32 sequence, u32 split, u32 head) {
  return op.partials + ((u64(sequence) * op.splits + split) * op.heads + head) * (SUMS + op.dim);
}

// The partial results of a block's teams, in shared memory. A team is the lanes that work on the same keys.
struct TeamPartials {
  u32 teams, heads, width;

  __device__ float* of(u32 team, u32 head) const {
    return reinterpret_cast<float*>(shared_memory()) + (team * heads + head) * (SUMS + width);
  }

  // Merges the teams' results, and writes the output if the sequence has no other split.
  __device__ void finish(const CachedAttentionArgs& op, const Task& task) const {
    __syncthreads();
    bool is_only_split = task.context.splits() == 1;
    for (u32 at = threadIdx.x; at < task.heads * op.dim; at += THREADS) {
      u32 head = at / op.dim;
      u32 col = at % op.dim;
      Merged merged = merge(of(0, head), teams, heads * (SUMS + width), col);
      if (is_only_split) {
        float output = merged.output(op, task.first_head + head);
        op.out.set(op.out.index(task.sequence, task.first_head * op.dim + at), output);
        continue;
      }
      float* partial = partial_of_split(op, task.sequence, task.split, task.first_head + head);
      partial[SUMS + col] = merged.sum;
      if (col == 0) {
        partial[HIGHEST] = merged.highest;
        partial[TOTAL] = merged.total;
      }
    }
  }
};

// Loads 16 bytes, or gives zeros.
__device__ inline Words load_words_if(bool is_present, const char* from) {
  return is_present ? load_words(from) : Words{};
}

// Packs the low halves, or the high halves, of two words.
__device__ inline u32 low_halves(u32 first, u32 second) { return (first & 0xffff) | second << 16; }
__device__ inline u32 high_halves(u32 first, u32 second) { return first >> 16 | (second & 0xffff0000); }

// Attends in bf16 on the tensor cores, for heads whose size is a multiple of 8 and at most DIM. A team is a warp, and
// takes 16 keys at a time. It computes scores = q·kᵀ, and then sumsᵀ += vᵀ·weightsᵀ, for 8 heads in each of TILES.
//
// The order of a head's columns does not matter to either product. So a lane loads 8 neighbouring columns at once, and
// uses them wherever the instruction wants that lane's share.
template <int DIM, int TILES>
__device__ inline void attend_on_tensor_cores(const CachedAttentionArgs& op) {
  Task task(op, 8 * TILES);
  if (task.start >= task.end) return;
  append_to_cache(op, task);
  // `g` and `t` have the meaning that they have in `multiply_add`.
  u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;

  // A lane follows the softmax of head g of each tile. It has columns 32·i + 4·t and the next 7 of that query.
  u32 q[2][DIM / 32][4] = {};
  float highest[TILES], total[TILES];
  EACH(tile, TILES) {
    EACH(i, DIM / 32) {
      Vec8 x = task.load_query(op, 8 * tile + g, 32 * i + 4 * t);
      EACH(w, 4) q[tile][i][w] = bf16_pair(x[2 * w], x[2 * w + 1]);
    }
    highest[tile] = LOWEST;
    total[tile] = 0.0f;
  }
  // sums[tile][i][w] has column 64·i + 8·g + 2·w of heads t and t + 1, and then the next column of both.
  float sums[TILES][DIM / 64][4][4] = {};

  for (u32 first = task.start + 16 * warp; first < task.end; first += 16 * WARPS) {
    // A lane loads from keys g and g + 8, and from values t, t + 1, t + 8 and t + 9.
    Words k[2][DIM / 32], v[4][DIM / 64];
    EACH(half, 2) {
      const char* row = op.keys.data + 2 * task.cache_index(op.keys, first + 8 * half + g);
      EACH(i, DIM / 32) k[half][i] = load_words_if(32 * i + 4 * t < op.dim, row + 2 * (32 * i + 4 * t));
    }
    auto load_values = [&] {
      EACH(n, 4) {
        const char* row = op.values.data + 2 * task.cache_index(op.values, first + n / 2 * 8 + t + n % 2);
        EACH(i, DIM / 64) v[n][i] = load_words_if(64 * i + 8 * g < op.dim, row + 2 * (64 * i + 8 * g));
      }
    };
    // The widest heads leave no registers for the values until the keys have been used. The barrier below keeps the
    // compiler from loading them earlier.
    if (DIM <= 128) load_values();

    float scores[2][4] = {};
    EACH(i, DIM / 32) EACH(pair, 2) EACH(half, 2) {
      int w = 2 * pair;
      Words queries{{q[0][i][w], q[1][i][w], q[0][i][w + 1], q[1][i][w + 1]}};
      multiply_add(scores[half], queries, k[half][i].w[w], k[half][i].w[w + 1]);
    }
    if (DIM > 128) {
      warp_barrier();
      load_values();
    }

    EACH(tile, TILES) {
      // The lane's scores are for the same four tokens as its values.
      float weights[4];
      float higher = highest[tile];
      EACH(n, 4) {
        bool is_present = first + n / 2 * 8 + t + n % 2 < task.end;
        weights[n] = is_present ? scores[n / 2][2 * tile + n % 2] * op.scale_log2 : MINUS_INFINITY;
        higher = fmaxf(higher, weights[n]);
      }
      higher = warp_max(higher, 4);
      float rescale = fast_exp2(highest[tile] - higher);
      highest[tile] = higher;
      total[tile] *= rescale;
      EACH(n, 4) {
        weights[n] = fast_exp2(weights[n] - higher);
        total[tile] += weights[n];
      }

      float rescales[2];
      EACH(head, 2) rescales[head] = __uint_as_float(shuffle(__float_as_uint(rescale), 4 * (t + head)));
      u32 early_weights = bf16_pair(weights[0], weights[1]);
      u32 late_weights = bf16_pair(weights[2], weights[3]);
      EACH(i, DIM / 64) EACH(w, 4) {
        EACH(n, 4) sums[tile][i][w][n] *= rescales[n % 2];
        Words values{{low_halves(v[0][i].w[w], v[1][i].w[w]), high_halves(v[0][i].w[w], v[1][i].w[w]),
                      low_halves(v[2][i].w[w], v[3][i].w[w]), high_halves(v[2][i].w[w], v[3][i].w[w])}};
        multiply_add(sums[tile][i][w], values, early_weights, late_weights);
      }
    }
  }

  TeamPartials partials{WARPS, 8 * TILES, DIM};
  EACH(tile, TILES) {
    float total_of_head = warp_sum(total[tile], 4);
    if (t == 0) {
      partials.of(warp, 8 * tile + g)[HIGHEST] = highest[tile];
      partials.of(warp, 8 * tile + g)[TOTAL] = total_of_head;
    }
    EACH(i, DIM / 64) EACH(w, 4) EACH(n, 4) {
      partials.of(warp, 8 * tile + t + n % 2)[SUMS + 64 * i + 8 * g + 2 * w + n / 2] = sums[tile][i][w][n];
    }
  }
  partials.finish(op, task);
}

// Loads `count` values of the cache. With WHOLE_F32, they are f32, aligned, and eight or none. Nothing then branches on
// the type, so several loads can be in flight.
template <bool WHOLE_F32>
__device__ inline Vec8 load_cached(const Tensor& cache, u64 at, int count) {
  if constexpr (WHOLE_F32) {
    Vec8 x;
    EACH(half, 2) {
      Words words = load_words_if(count > 0, cache.data + 4 * at + 16 * half);
      EACH(w, 4) x[4 * half + w] = __uint_as_float(words.w[w]);
    }
    return x;
  } else {
    return cache.load(at, count);
  }
}

// Attends in f32 arithmetic, for heads of any size up to 256 · PIECES. A lane holds PIECES times 8 neighbouring
// columns. A team has as many lanes as a head then needs, rounded up to a power of two. More pieces leave registers for
// fewer heads, and for fewer keys at a time.
template <bool WHOLE_F32, int PIECES>
__device__ inline void attend_in_f32(const CachedAttentionArgs& op) {
  constexpr int HEADS = 8 / PIECES, KEYS = 2 / PIECES;
  Task task(op, HEADS);
  if (task.start >= task.end) return;
  append_to_cache(op, task);
  u32 lanes = 1;
  while (8 * PIECES * lanes < op.dim) lanes *= 2;
  u32 teams = THREADS / lanes, team = threadIdx.x / lanes, col = threadIdx.x % lanes * 8 * PIECES;
  int counts[PIECES];
  EACH(p, PIECES) counts[p] = col + 8 * p < op.dim ? within(col + 8 * p, op.dim) : 0;

  Vec8 q[HEADS][PIECES], sums[HEADS][PIECES] = {};
  float highest[HEADS], total[HEADS] = {};
  EACH(head, HEADS) {
    EACH(p, PIECES) q[head][p] = task.load_query(op, head, col + 8 * p);
    highest[head] = LOWEST;
  }
  // All teams take equally many turns, since the whole warp must take part in a shuffle.
  for (u32 first = task.start; first < task.end; first += KEYS * teams) {
    Vec8 k[KEYS][PIECES], v[KEYS][PIECES];
    EACH(n, KEYS) EACH(p, PIECES) {
      u32 token = first + n * teams + team;
      k[n][p] = load_cached<WHOLE_F32>(op.keys, task.cache_index(op.keys, token) + col + 8 * p, counts[p]);
      v[n][p] = load_cached<WHOLE_F32>(op.values, task.cache_index(op.values, token) + col + 8 * p, counts[p]);
    }
    EACH(head, HEADS) {
      if (head >= task.heads) continue;
      float scores[KEYS];
      float higher = highest[head];
      EACH(n, KEYS) {
        float product = 0.0f;
        EACH(p, PIECES) EACH(i, 8) product += q[head][p][i] * k[n][p][i];
        product = warp_sum(product, lanes);
        scores[n] = first + n * teams + team < task.end ? product * op.scale_log2 : MINUS_INFINITY;
        higher = fmaxf(higher, scores[n]);
      }
      float rescale = fast_exp2(highest[head] - higher);
      highest[head] = higher;
      total[head] *= rescale;
      EACH(p, PIECES) EACH(i, 8) sums[head][p][i] *= rescale;
      EACH(n, KEYS) {
        float weight = fast_exp2(scores[n] - higher);
        total[head] += weight;
        EACH(p, PIECES) EACH(i, 8) sums[head][p][i] += weight * v[n][p][i];
      }
    }
  }

  TeamPartials partials{teams, HEADS, 8 * PIECES * lanes};
  EACH(head, HEADS) {
    if (head >= task.heads) continue;
    float* partial = partials.of(team, head);
    EACH(p, PIECES) EACH(i, 8) partial[SUMS + col + 8 * p + i] = sums[head][p][i];
    if (col == 0) {
      partial[HIGHEST] = highest[head];
      partial[TOTAL] = total[head];
    }
  }
  partials.finish(op, task);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_cached_64(CachedAttentionArgs op) {
  attend_on_tensor_cores<64, 1>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_cached_128(CachedAttentionArgs op) {
  attend_on_tensor_cores<128, 1>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_cached_128_large_group(CachedAttentionArgs op) {
  attend_on_tensor_cores<128, 2>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_cached_256(CachedAttentionArgs op) {
  attend_on_tensor_cores<256, 1>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_cached_f32(CachedAttentionArgs op) {
  attend_in_f32<true, 1>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_cached_any(CachedAttentionArgs op) {
  attend_in_f32<false, 1>(op);
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_cached_512(CachedAttentionArgs op) {
  attend_in_f32<false, 2>(op);
}

// Writes the output of the sequences that have several splits. A thread takes one value.
extern "C" __global__ void combine_splits(CachedAttentionArgs op) {
  u32 sequence = blockIdx.y;
  u32 at = blockIdx.x * THREADS + threadIdx.x;
  u32 splits = Context(op, sequence).splits();
  if (splits == 1 || at >= op.heads * op.dim) return;
  const float* partials = partial_of_split(op, sequence, 0, at / op.dim);
  Merged merged = merge(partials, splits, op.heads * (SUMS + op.dim), at % op.dim);
  op.out.set(op.out.index(sequence, at), merged.output(op, at / op.dim));
}
