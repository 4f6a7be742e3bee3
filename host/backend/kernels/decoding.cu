// The kernels of generation: attention over a KV cache, Mamba-2's recurrence from cached states, and token sampling.
// src/decoding.rs and src/ops.rs say what they compute.
#include "tensor.cuh"

constexpr u32 WARPS = 8, THREADS = 32 * WARPS, MAX_DIM = 256;

struct CachedAttentionArgs {
  Tensor q, keys, values, out;
  const u32* spans;
  u32 heads, kv_heads, dim, window;
  float scale;
};

// Attends over the KV cache. A block takes one sequence and head. Its warps take the keys in turn, and each lane takes
// eight values of a key.
extern "C" __global__ void attend_cached(CachedAttentionArgs op) {
  u32 warp = threadIdx.x / 32, col = threadIdx.x % 32 * 8, head = blockIdx.y;
  const u32* span = op.spans + 4 * blockIdx.x;
  u32 shared = span[1] - span[0], len = shared + span[3] - span[2];
  int count = col < op.dim ? within(col, op.dim) : 0;
  u64 query = (u64(blockIdx.x) * op.heads + head) * op.dim;
  Vec8 q = op.q.load(query + col, count), sums = {};
  float highest = MINUS_INFINITY, total = 0.0f;
  for (u32 token = (len > op.window ? len - op.window : 0) + warp; token < len; token += WARPS) {
    u64 slot = token < shared ? span[0] + token : span[2] + token - shared;
    u64 at = (slot * op.kv_heads + head / (op.heads / op.kv_heads)) * op.dim + col;
    Vec8 k = op.keys.load(at, count), v = op.values.load(at, count);
    float score = 0.0f;
    EACH(i, 8) score += q[i] * k[i];
    score = warp_sum(score) * op.scale;
    float higher = fmaxf(highest, score), rescale = expf(highest - higher), weight = expf(score - higher);
    EACH(i, 8) sums[i] = sums[i] * rescale + weight * v[i];
    total = total * rescale + weight;
    highest = higher;
  }

  // The warps' online softmaxes are merged here. A warp may have had no key.
  float share = expf(highest - block_max(highest));
  total = block_sum(col == 0 ? total * share : 0.0f);
  float* parts = reinterpret_cast<float*>(shared_memory());
  EACH(i, 8) parts[warp * MAX_DIM + col + i] = sums[i] * share;
  __syncthreads();
  if (threadIdx.x >= op.dim) return;
  float sum = 0.0f;
  for (u32 other = 0; other < WARPS; other++) sum += parts[other * MAX_DIM + threadIdx.x];
  op.out.set(query + threadIdx.x, sum / total);
}

struct CachedScanArgs {
  Tensor xbc, dt, out;
  const float *dt_bias, *a_log, *d;
  const u32* runs;
  float* states;
  u32 heads, dim, groups, state;
  float dt_limits[2];
};

// A block takes one run of tokens and one head, and a thread takes one of the head's values.
extern "C" __global__ void scan_cached(CachedScanArgs op) {
  if (threadIdx.x >= op.dim) return;
  const u32* run = op.runs + 3 * blockIdx.x;
  u32 head = blockIdx.y, inner = op.heads * op.dim, col = head * op.dim + threadIdx.x;
  u32 channels = inner + 2 * op.groups * op.state, b = inner + head / (op.heads / op.groups) * op.state;
  float* h = op.states + (u64(run[2]) * op.heads + head) * op.state * op.dim + threadIdx.x;
  for (u64 token = run[0]; token < run[1]; token++) {
    float delta = clamped(softplus(op.dt.get(token * op.heads + head) + op.dt_bias[head]), op.dt_limits);
    float decay = expf(-delta * expf(op.a_log[head])), x = op.xbc.get(token * channels + col), y = op.d[head] * x;
    for (u32 n = 0; n < op.state; n++) {
      float next = decay * h[n * op.dim] + delta * op.xbc.get(token * channels + b + n) * x;
      h[n * op.dim] = next;
      y += op.xbc.get(token * channels + b + op.groups * op.state + n) * next;
    }
    op.out.set(token * inner + col, y);
  }
}

// One row's sampling weights, which are computed on demand. Those below `threshold` count as zero.
struct Weights {
  const float* logits;
  u32 allowed;
  float highest, inverse_temperature, threshold;

  __device__ float operator[](u32 id) const {
    float weight = expf((logits[id] - highest) * inverse_temperature);
    return weight >= threshold ? weight : 0.0f;
  }

  // Returns the count or the sum of the weights that reach `least`.
  __device__ float measure(float least, bool count) const {
    float sum = 0.0f;
    for (u32 id = threadIdx.x; id < allowed; id += THREADS) {
      float weight = (*this)[id];
      if (weight >= least) sum += count ? 1.0f : weight;
    }
    return block_sum(sum);
  }

  // Raises the threshold as far as it goes while the measure is at least `wanted`, a bit at a time.
  __device__ void raise_threshold(float wanted, bool count) {
    u32 found = 0;
    for (u32 bit = 1u << 29; bit > 0; bit /= 2) {
      if (measure(__uint_as_float(found | bit), count) >= wanted) found |= bit;
    }
    threshold = fmaxf(threshold, __uint_as_float(found));
  }
};

// A block samples one row's token. `top_k` is zero if it leaves nothing out.
extern "C" __global__ void sample_tokens(const float* all_logits, const float* uniforms, float* out, u32 vocab,
                                         u32 allowed, float temperature, u32 top_k, float top_p) {
  const float* logits = all_logits + u64(blockIdx.x) * vocab;
  float highest = MINUS_INFINITY, best = MINUS_INFINITY, sum = 0.0f;
  for (u32 id = threadIdx.x; id < vocab; id += THREADS) {
    highest = fmaxf(highest, logits[id]);
    if (id < allowed) best = fmaxf(best, logits[id]);
  }
  highest = block_max(highest);
  best = block_max(best);
  for (u32 id = threadIdx.x; id < vocab; id += THREADS) sum += expf(logits[id] - highest);
  sum = block_sum(sum);

  u32 chosen = 0;
  if (temperature == 0.0f) {
    float first = float(allowed - 1);
    for (u32 id = threadIdx.x; id < allowed; id += THREADS) first = logits[id] == best ? fminf(first, float(id)) : first;
    chosen = u32(-block_max(-first));
  } else {
    Weights weights{logits, allowed, best, 1.0f / temperature, 0.0f};
    if (top_k) weights.raise_threshold(float(top_k), true);
    if (top_p < 1.0f) weights.raise_threshold(top_p * weights.measure(0.0f, false), false);

    // Each thread sums a run of ids. The first thread then finds the run, and the id in it.
    u32 each = (allowed + THREADS - 1) / THREADS, run = 0;
    float *runs = reinterpret_cast<float*>(shared_memory()), own = 0.0f, total = 0.0f;
    for (u32 id = threadIdx.x * each; id < (threadIdx.x + 1) * each && id < allowed; id++) own += weights[id];
    runs[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (u32 other = 0; other < THREADS; other++) total += runs[other];
    float left = uniforms[blockIdx.x] * total, rest = left;
    for (u32 other = 0; other < THREADS && left >= 0.0f; other++) {
      if (runs[other] > 0.0f) run = other, rest = left, left -= runs[other];
    }
    for (u32 id = run * each; id < (run + 1) * each && id < allowed && rest >= 0.0f; id++) {
      if (weights[id] > 0.0f) chosen = id, rest -= weights[id];
    }
  }
  if (threadIdx.x > 0) return;
  out[2 * blockIdx.x] = float(chosen);
  out[2 * blockIdx.x + 1] = logits[chosen] - highest - logf(sum);
}
