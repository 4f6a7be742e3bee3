// Causal flash attention on the tensor cores, in bf16, for heads of 64 and 128. Scores never leave registers.
//
// With S = q·kᵀ·scale, P = softmax(S), δ = rowsum(dO·O) and dS = P·(dO·vᵀ - δ)·scale:
// O = P·v, dq = dS·k, dk = dSᵀ·q and dv = Pᵀ·dO. The backward has one kernel for blocks of queries and one for blocks
// of keys, so that each block owns what it sums.
//
// A block owns 64 tokens of one head, 16 for each of its four warps, and streams the other tokens past them 64 at a
// time. Blocks ignore where rows begin and end, because the mask keeps rows apart.
#include "tensor.cuh"

constexpr int BLOCK = 64, THREADS = 128;

typedef unsigned short bf16;

struct Operands {
  bf16 *q, *k, *v, *out, *d_out, *dq, *dk, *dv;
  float *lse, *deltas;  // [tokens, heads]
  const u32* positions;
  u32 tokens, heads, kv_heads, window;
  float scale;

  // Returns the first key that `query` sees. Past the last token, a query sees nothing.
  __device__ u32 first_seen(u32 query) const {
    return query < tokens ? first_key(positions, query, window) : query + 1;
  }
};

// A warp's 16 rows by N columns, laid out as `multiply_add` leaves them. A lane has two rows:
// v[n][i] is at row(i / 2) and col(n, i).
template <int N>
struct Sums {
  float v[N / 8][4];
  __device__ Sums() { EACH(n, N / 8) EACH(i, 4) v[n][i] = 0.0f; }
};

__device__ inline u32 row(int which) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * which; }
__device__ inline u32 col(int n, int i) { return 8 * n + threadIdx.x % 4 * 2 + i % 2; }

// 64 tokens of one head in shared memory. Rows are padded so that eight of them use different banks.
template <int D>
struct Tile {
  bf16 at[BLOCK][D + 8];

  // Loads the tokens from `first` on. Tokens past the last are zero.
  __device__ void load(const bf16* from, u32 first, u32 tokens, u32 head, u32 heads) {
    EACH(round, BLOCK * D / 8 / THREADS) {
      u32 run = round * THREADS + threadIdx.x, r = run / (D / 8), c = run % (D / 8) * 8;
      Words words = {};
      if (first + r < tokens) words = load_words(from + (u64(first + r) * heads + head) * D + c);
      store_words(&at[r][c], words);
    }
  }
};

// Returns this warp's rows of a·bᵀ.
template <int D>
__device__ inline Sums<BLOCK> times_transposed(const Tile<D>& a, const Tile<D>& b) {
  u32 lane = threadIdx.x % 32;
  Sums<BLOCK> s;
  EACH(k, D / 16) {
    Words left = load_matrices(&a.at[threadIdx.x / 32 * 16 + lane % 16][16 * k + lane / 16 * 8]);
    EACH(n, BLOCK / 16) {
      Words right = load_matrices(&b.at[16 * n + lane / 16 * 8 + lane % 8][16 * k + lane / 8 % 2 * 8]);
      multiply_add(s.v[2 * n], left, right.w[0], right.w[1]);
      multiply_add(s.v[2 * n + 1], left, right.w[2], right.w[3]);
    }
  }
  return s;
}

// Computes sums += a·b. Two neighbouring results of one GEMM are laid out like the left operand of the next.
template <int D>
__device__ inline void add_product(Sums<D>& sums, const Sums<BLOCK>& a, const Tile<D>& b) {
  u32 lane = threadIdx.x % 32;
  EACH(k, BLOCK / 16) {
    Words left;
    EACH(i, 4) left.w[i] = bf16_pair(a.v[2 * k + i / 2][i % 2 * 2], a.v[2 * k + i / 2][i % 2 * 2 + 1]);
    EACH(n, D / 16) {
      Words right = load_matrices_transposed(&b.at[16 * k + lane % 16][16 * n + lane / 16 * 8]);
      multiply_add(sums.v[2 * n], left, right.w[0], right.w[1]);
      multiply_add(sums.v[2 * n + 1], left, right.w[2], right.w[3]);
    }
  }
}

template <int D>
__device__ inline void store(bf16* to, const Sums<D>& sums, u32 first, u32 tokens, u32 head, u32 heads) {
  EACH(r, 2) if (first + row(r) < tokens) {
    bf16* line = to + (u64(first + row(r)) * heads + head) * D;
    EACH(n, D / 8) *reinterpret_cast<u32*>(line + col(n, 0)) = bf16_pair(sums.v[n][2 * r], sums.v[n][2 * r + 1]);
  }
}

// Waits until nobody reads the tiles, and returns when they hold the next keys and values.
template <int D>
__device__ inline void next_keys(const Operands& o, Tile<D>& k, Tile<D>& v, u32 first, u32 head) {
  u32 kv_head = head / (o.heads / o.kv_heads);
  __syncthreads();
  k.load(o.k, first, o.tokens, kv_head, o.kv_heads);
  v.load(o.v, first, o.tokens, kv_head, o.kv_heads);
  __syncthreads();  // The tiles are whole.
}

// Late queries see the most keys, so their blocks start first.
__device__ inline u32 first_query() { return (gridDim.x - 1 - blockIdx.x) * BLOCK; }

template <int D>
__device__ inline void forward(const Operands& o) {
  Tile<D>* tiles = reinterpret_cast<Tile<D>*>(shared_memory());
  Tile<D>&q = tiles[0], &k = tiles[1], &v = tiles[2];
  u32 start = first_query(), head = blockIdx.y;
  u32 seen_from[2] = {o.first_seen(start + row(0)), o.first_seen(start + row(1))};
  float highest[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {0.0f, 0.0f};
  Sums<D> out;

  q.load(o.q, start, o.tokens, head, o.heads);
  for (u32 first = o.first_seen(start); first < start + BLOCK && first < o.tokens; first += BLOCK) {
    next_keys(o, k, v, first, head);
    Sums<BLOCK> p = times_transposed(q, k);
    EACH(r, 2) {
      float now = highest[r];
      EACH(n, BLOCK / 8) EACH(i, 2) {
        u32 key = first + col(n, i);
        float& score = p.v[n][2 * r + i];
        score = key >= seen_from[r] && key <= start + row(r) ? score * o.scale : MINUS_INFINITY;
        now = fmaxf(now, score);
      }
      now = warp_max(now, 4);
      // A query may have seen nothing yet.
      float base = now == MINUS_INFINITY ? 0.0f : now, rescale = __expf(highest[r] - base);
      highest[r] = now;
      total[r] *= rescale;
      EACH(n, BLOCK / 8) EACH(i, 2) total[r] += p.v[n][2 * r + i] = __expf(p.v[n][2 * r + i] - base);
      EACH(n, D / 8) EACH(i, 2) out.v[n][2 * r + i] *= rescale;
    }
    add_product(out, p, v);
  }

  EACH(r, 2) {
    float sum = warp_sum(total[r], 4), share = 1.0f / sum;
    EACH(n, D / 8) EACH(i, 2) out.v[n][2 * r + i] *= share;
    if (start + row(r) < o.tokens && threadIdx.x % 4 == 0) {
      o.lse[u64(start + row(r)) * o.heads + head] = highest[r] + logf(sum);
    }
  }
  store(o.out, out, start, o.tokens, head, o.heads);
}

// What the backward needs to know of one query.
struct Query {
  u32 seen_from;
  float lse, delta;
};

__device__ inline Query describe(const Operands& o, u32 token, u32 head) {
  u64 at = u64(token) * o.heads + head;
  return token < o.tokens ? Query{o.first_seen(token), o.lse[at], o.deltas[at]} : Query{token + 1, 0.0f, 0.0f};
}

__device__ inline float probability(const Operands& o, float score, u32 key, u32 token, Query query) {
  return key >= query.seen_from && key <= token ? __expf(score * o.scale - query.lse) : 0.0f;
}

template <int D>
__device__ inline void backward_queries(const Operands& o) {
  Tile<D>* tiles = reinterpret_cast<Tile<D>*>(shared_memory());
  Tile<D>&q = tiles[0], &k = tiles[1], &v = tiles[2], &d_out = tiles[3];
  u32 start = first_query(), head = blockIdx.y;
  Query queries[2] = {describe(o, start + row(0), head), describe(o, start + row(1), head)};
  Sums<D> dq;

  q.load(o.q, start, o.tokens, head, o.heads);
  d_out.load(o.d_out, start, o.tokens, head, o.heads);
  for (u32 first = o.first_seen(start); first < start + BLOCK && first < o.tokens; first += BLOCK) {
    next_keys(o, k, v, first, head);
    Sums<BLOCK> s = times_transposed(q, k), d = times_transposed(d_out, v);
    EACH(n, BLOCK / 8) EACH(i, 4) {
      float p = probability(o, s.v[n][i], first + col(n, i), start + row(i / 2), queries[i / 2]);
      d.v[n][i] = p * (d.v[n][i] - queries[i / 2].delta) * o.scale;
    }
    add_product(dq, d, k);
  }
  store(o.dq, dq, start, o.tokens, head, o.heads);
}

// Writes dk and dv. Here the scores are transposed, with a row for each key.
template <int D>
__device__ inline void backward_keys(const Operands& o) {
  Tile<D>* tiles = reinterpret_cast<Tile<D>*>(shared_memory());
  Tile<D>&q = tiles[0], &k = tiles[1], &v = tiles[2], &d_out = tiles[3];
  Query* queries = reinterpret_cast<Query*>(tiles + 4);
  u32 start = blockIdx.x * BLOCK, kv_head = blockIdx.y, group = o.heads / o.kv_heads;
  Sums<D> dk, dv;

  k.load(o.k, start, o.tokens, kv_head, o.kv_heads);
  v.load(o.v, start, o.tokens, kv_head, o.kv_heads);
  for (u32 first = start; first < o.tokens && o.first_seen(first) < start + BLOCK; first += BLOCK) {
    for (u32 head = kv_head * group; head < (kv_head + 1) * group; head++) {
      __syncthreads();
      q.load(o.q, first, o.tokens, head, o.heads);
      d_out.load(o.d_out, first, o.tokens, head, o.heads);
      if (threadIdx.x < BLOCK) queries[threadIdx.x] = describe(o, first + threadIdx.x, head);
      __syncthreads();

      Sums<BLOCK> p = times_transposed(k, q);
      EACH(n, BLOCK / 8) EACH(i, 4) {
        p.v[n][i] = probability(o, p.v[n][i], start + row(i / 2), first + col(n, i), queries[col(n, i)]);
      }
      add_product(dv, p, d_out);
      Sums<BLOCK> d = times_transposed(v, d_out);
      EACH(n, BLOCK / 8) EACH(i, 4) d.v[n][i] = p.v[n][i] * (d.v[n][i] - queries[col(n, i)].delta) * o.scale;
      add_product(dk, d, q);
    }
  }
  store(o.dk, dk, start, o.tokens, kv_head, o.kv_heads);
  store(o.dv, dv, start, o.tokens, kv_head, o.kv_heads);
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_64(Operands o) { forward<64>(o); }
extern "C" __global__ void __launch_bounds__(THREADS) attention_128(Operands o) { forward<128>(o); }
extern "C" __global__ void __launch_bounds__(THREADS) attention_dq_64(Operands o) { backward_queries<64>(o); }
extern "C" __global__ void __launch_bounds__(THREADS) attention_dq_128(Operands o) { backward_queries<128>(o); }
extern "C" __global__ void __launch_bounds__(THREADS) attention_dkv_64(Operands o) { backward_keys<64>(o); }
extern "C" __global__ void __launch_bounds__(THREADS) attention_dkv_128(Operands o) { backward_keys<128>(o); }
