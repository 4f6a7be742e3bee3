// The kernels that run between cuBLAS's GEMMs in one chunk of Mamba-2's scan. src/cpu/scan.rs has the formulas. A block
// has CHUNK threads, and all scratch is f32.
#include "tensor.cuh"

constexpr u32 CHUNK = 128;

struct Step {
  float delta, log_decay, entering, leaving;
};

struct Chunk {
  const u32* positions;
  Step* steps;  // [heads, CHUNK]
  const float *dt_bias, *a_log, *d;
  u32 len, heads, dim, heads_per_group;
  float dt_limits[2];

  __device__ u32 inner() const { return heads * dim; }
  __device__ Step& step(u32 head, u32 t) const { return steps[head * CHUNK + t]; }
  __device__ bool sees(u32 t, u32 s) const { return s <= t && t - s <= positions[t]; }

  __device__ float decay(u32 head, u32 t, u32 s) const {
    return sees(t, s) ? expf(step(head, t).log_decay - step(head, s).log_decay) : 0.0f;
  }

  // Returns the weight with which a token adds to the leaving state, or reads the entering one.
  __device__ float weight(u32 head, u32 t, bool leaving) const {
    return leaving ? step(head, t).leaving * step(head, t).delta : step(head, t).entering;
  }

  // Returns the index of a token's column of x in [groups, CHUNK, heads_per_group · dim].
  __device__ u64 by_group(u32 t, u32 col) const {
    u32 width = heads_per_group * dim;
    return (u64(col / width) * CHUNK + t) * width + col % width;
  }

  __device__ float raw_step(Tensor dt, u32 head, u32 t) const { return dt.get(u64(t) * heads + head) + dt_bias[head]; }
};

// Returns the index of an entry in [matrices, CHUNK, CHUNK].
__device__ inline u64 pair(u32 matrix, u32 t, u32 s) { return (u64(matrix) * CHUNK + t) * CHUNK + s; }

// Computes each token's step size and decays. A block takes one head, and a thread one token.
extern "C" __global__ void scan_steps(Chunk c, Tensor dt) {
  u32 head = blockIdx.x, t = threadIdx.x;
  float delta = t < c.len ? clamped(softplus(c.raw_step(dt, head, t)), c.dt_limits) : 0.0f;
  float* logs = reinterpret_cast<float*>(shared_memory());
  logs[t] = -expf(c.a_log[head]) * delta;
  __syncthreads();
  if (t >= c.len) return;
  float own = 0.0f, total = 0.0f;
  for (u32 s = 0; s < c.len; s++) {
    total += logs[s];
    if (s == t) own = total;
  }
  c.step(head, t) =
      Step{delta, own, c.positions[t] > t ? expf(own) : 0.0f, c.sees(c.len - 1, t) ? expf(total - own) : 0.0f};
}

// out = weight · from, for the columns of x. The blocks go across them, and down the tokens.
extern "C" __global__ void scan_weigh(Chunk c, float* out, const float* from, u32 stride, u32 leaving) {
  u32 col = blockIdx.x * CHUNK + threadIdx.x, t = blockIdx.y;
  if (col < c.inner()) out[u64(t) * c.inner() + col] = c.weight(col / c.dim, t, leaving) * from[u64(t) * stride + col];
}

// Decays a state across the chunk. The blocks go across a head's `size` values, and down the heads.
extern "C" __global__ void scan_decay(Chunk c, float* to, const float* from, u32 size) {
  u32 at = blockIdx.x * CHUNK + threadIdx.x, head = blockIdx.y;
  if (at < size) to[u64(head) * size + at] = c.step(head, c.len - 1).entering * from[u64(head) * size + at];
}

// Computes M from G. The blocks go across the tokens t, and down the heads.
extern "C" __global__ void scan_mix(Chunk c, float* m, const float* g) {
  u32 s = threadIdx.x, t = blockIdx.x, head = blockIdx.y;
  if (s < c.len)
    m[pair(head, t, s)] = g[pair(head / c.heads_per_group, t, s)] * c.decay(head, t, s) * c.step(head, s).delta;
}

// Computes dG from dM. The blocks go across the tokens t, and down the groups.
extern "C" __global__ void scan_mix_backward(Chunk c, float* dg, const float* dm) {
  u32 s = threadIdx.x, t = blockIdx.x, group = blockIdx.y;
  if (s >= c.len) return;
  float sum = 0.0f;
  for (u32 head = group * c.heads_per_group; head < (group + 1) * c.heads_per_group; head++) {
    sum += dm[pair(head, t, s)] * c.decay(head, t, s) * c.step(head, s).delta;
  }
  dg[pair(group, t, s)] = sum;
}

// Writes y or dx as out = within + weight · across + d · skipped. `within` is [heads, CHUNK, dim], and `across` is by
// group.
extern "C" __global__ void scan_combine(Chunk c, Tensor out, u32 out_stride, const float* within, const float* across,
                                        const float* skipped, u32 stride, u32 leaving) {
  u32 col = blockIdx.x * CHUNK + threadIdx.x, t = blockIdx.y, head = col / c.dim;
  if (col >= c.inner()) return;
  float carried = c.weight(head, t, leaving) * across[c.by_group(t, col)];
  float sum =
      within[(u64(head) * CHUNK + t) * c.dim + col % c.dim] + carried + c.d[head] * skipped[u64(t) * stride + col];
  out.set(u64(t) * out_stride + col, sum);
}

// Copies dB and dC from [2 · groups, CHUNK, state] to their columns after x's.
extern "C" __global__ void scan_store_shared(Chunk c, Tensor out, u32 channels, const float* grads, u32 state) {
  u32 col = blockIdx.x * CHUNK + threadIdx.x, t = blockIdx.y;
  if (c.inner() + col >= channels) return;
  out.set(u64(t) * channels + c.inner() + col, grads[(u64(col / state) * CHUNK + t) * state + col % state]);
}

struct Paths {
  // from_state = C·Hᵀ and to_state = B·dHᵀ, both by group.
  const float *xbc, *dy, *g, *m, *dm, *from_state, *to_state, *h, *dh;
  u32 channels, state;
};

// Writes the gradient for dt, as `PathGradients` does in src/cpu/scan.rs. A block takes one head, and a thread one
// token.
extern "C" __global__ void scan_steps_backward(Chunk c, Tensor d_dt, Tensor dt, Paths p) {
  u32 head = blockIdx.x, t = threadIdx.x, size = c.dim * p.state;
  float through = 0.0f;
  for (u32 at = t; at < size; at += CHUNK) through += p.h[u64(head) * size + at] * p.dh[u64(head) * size + at];
  through = block_sum(through) * c.step(head, c.len - 1).entering;

  float *ending = reinterpret_cast<float*>(shared_memory()), *passing = ending + CHUNK;
  float received = 0.0f, sent_within = 0.0f, sent_on = 0.0f;
  if (t < c.len) {
    for (u32 col = head * c.dim; col < (head + 1) * c.dim; col++) {
      received += p.dy[u64(t) * c.inner() + col] * p.from_state[c.by_group(t, col)];
      sent_on += p.xbc[u64(t) * p.channels + col] * p.to_state[c.by_group(t, col)];
    }
    received *= c.step(head, t).entering;
    sent_on *= c.step(head, t).leaving;
    for (u32 other = 0; other < c.len; other++) {
      received += p.dm[pair(head, t, other)] * p.m[pair(head, t, other)];
      sent_within +=
          p.dm[pair(head, other, t)] * p.g[pair(head / c.heads_per_group, other, t)] * c.decay(head, other, t);
    }
    ending[t] = received - c.step(head, t).delta * sent_within;
    passing[t] = c.step(head, t).delta * sent_on;
  }
  __syncthreads();
  if (t >= c.len) return;
  float crossing = through;
  for (u32 other = 0; other < c.len; other++) crossing += other < t ? passing[other] : ending[other];
  float raw = c.raw_step(dt, head, t), soft = softplus(raw);
  float slope = soft < c.dt_limits[0] || soft > c.dt_limits[1] ? 0.0f : sigmoid(raw);
  d_dt.set(u64(t) * c.heads + head, (sent_within + sent_on - expf(c.a_log[head]) * crossing) * slope);
}
