// Mamba-2's recurrence from cached states, a token at a time. src/ops.rs says what it computes.
#include "tensor.cuh"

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
