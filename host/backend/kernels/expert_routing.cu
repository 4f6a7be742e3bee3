// Chooses each token's experts, and sorts the assignments by expert. src/experts.rs defines the operations.
#include "tensor.cuh"

// src/cuda/experts/mod.rs has the same constant.
constexpr u32 SORT_THREADS = 256;

// src/cuda/experts/mod.rs declares the same layout.
struct RoutingArgs {
  Tensor logits;
  // Its `data` is null if the experts have no scales.
  Tensor expert_scales;
  u32* ids;
  u32 experts, top_k, renormalize;

  __device__ float scale_of(u32 expert) const { return expert_scales.data ? expert_scales.get(expert) : 1.0f; }
};

// A block of `route` or `route_backward` is one warp, and takes one token. Lane k holds the token's k-th expert.
__device__ inline float logit_of(const RoutingArgs& op, u32 expert) {
  return op.logits.get(op.logits.index(blockIdx.x, expert));
}

// Returns a number above zero by which experts are chosen. It rises with the logit, of which NaN is the highest, and
// then falls with the id. Its low half is the id's complement.
__device__ inline u64 priority(float logit, u32 expert) {
  u32 bits = __float_as_uint(logit);
  u32 rank = logit != logit ? ~0u : logit < 0.0f ? ~bits : bits | 0x80000000u;
  return u64(rank) << 32 | ~expert;
}

__device__ inline u64 warp_highest(u64 value) {
  for (int mask = 16; mask > 0; mask /= 2) {
    u64 high = shuffle(u32(value >> 32), threadIdx.x ^ mask);
    u64 other = high << 32 | shuffle(u32(value), threadIdx.x ^ mask);
    value = other > value ? other : value;
  }
  return value;
}

// The softmax of one token's logits. The whole warp must construct it.
struct Softmax {
  float highest, total;

  __device__ Softmax(const RoutingArgs& op, u32 lane_expert) {
    highest = logit_of(op, shuffle(lane_expert, 0));
    float share = 0.0f;
    if (!op.renormalize) {
      for (u32 expert = threadIdx.x; expert < op.experts; expert += 32) share += expf(logit_of(op, expert) - highest);
    } else if (threadIdx.x < op.top_k) {
      share = expf(logit_of(op, lane_expert) - highest);
    }
    total = warp_sum(share);
  }

  __device__ float probability(float logit) const { return expf(logit - highest) / total; }
};

extern "C" __global__ void route(RoutingArgs op, float* weights) {
  u32 lane_expert = 0;
  u64 last_chosen = 0;
  for (u32 slot = 0; slot < op.top_k; slot++) {
    u64 best = 0;
    for (u32 expert = threadIdx.x; expert < op.experts; expert += 32) {
      u64 candidate = priority(logit_of(op, expert), expert);
      if (candidate > best && (slot == 0 || candidate < last_chosen)) best = candidate;
    }
    last_chosen = warp_highest(best);
    if (slot == threadIdx.x) lane_expert = ~u32(last_chosen);
  }
  Softmax softmax(op, lane_expert);
  if (threadIdx.x >= op.top_k) return;
  u32 assignment = blockIdx.x * op.top_k + threadIdx.x;
  op.ids[assignment] = lane_expert;
  weights[assignment] = softmax.probability(logit_of(op, lane_expert)) * op.scale_of(lane_expert);
}

// d_logits = p · (g - Σ p·g), where p is the softmax and g its gradient, which only chosen experts have.
extern "C" __global__ void route_backward(RoutingArgs op, const float* d_weights, Tensor d_logits) {
  bool has_expert = threadIdx.x < op.top_k;
  u32 assignment = blockIdx.x * op.top_k + threadIdx.x;
  u32 lane_expert = has_expert ? op.ids[assignment] : 0;
  Softmax softmax(op, lane_expert);
  float probability = softmax.probability(logit_of(op, lane_expert));
  float grad = has_expert ? d_weights[assignment] * op.scale_of(lane_expert) : 0.0f;
  float mean = warp_sum(probability * grad);

  for (u32 expert = threadIdx.x; expert < op.experts; expert += 32) {
    float unless_chosen = op.renormalize ? 0.0f : -mean * softmax.probability(logit_of(op, expert));
    d_logits.set(d_logits.index(blockIdx.x, expert), unless_chosen);
  }
  warp_barrier();
  if (has_expert) d_logits.set(d_logits.index(blockIdx.x, lane_expert), probability * (grad - mean));
}

// Returns the sum of `value` over this lane and those before it.
__device__ inline u32 warp_running_sum(u32 value) {
  u32 lane = threadIdx.x % 32;
  for (u32 distance = 1; distance < 32; distance *= 2) {
    u32 earlier = shuffle(value, (lane - distance) % 32);
    if (lane >= distance) value += earlier;
  }
  return value;
}

// A block takes one expert, and reads all `count` ids. Its first row is the number of lower ids, so blocks need nothing
// from each other. Each thread takes a range of the assignments. It needs two words of shared memory for each warp.
extern "C" __global__ void __launch_bounds__(SORT_THREADS) sort_by_expert(const u32* ids, u32 count, u32 top_k,
                                                                          u32* offsets, u32* tokens, u32* rows) {
  constexpr u32 WARPS = SORT_THREADS / 32;
  u32 expert = blockIdx.x, warp = threadIdx.x / 32;
  u32 per_thread = (count + SORT_THREADS - 1) / SORT_THREADS;
  u32 first = threadIdx.x * per_thread;
  u32 end = first + per_thread < count ? first + per_thread : count;
  u32 lower = 0, own = 0;
  for (u32 assignment = first; assignment < end; assignment++) {
    lower += ids[assignment] < expert;
    own += ids[assignment] == expert;
  }

  u32* lower_of_warp = reinterpret_cast<u32*>(shared_memory());
  u32* own_of_warp = lower_of_warp + WARPS;
  u32 lower_so_far = warp_running_sum(lower), own_so_far = warp_running_sum(own);
  if (threadIdx.x % 32 == 31) {
    lower_of_warp[warp] = lower_so_far;
    own_of_warp[warp] = own_so_far;
  }
  __syncthreads();
  u32 row = own_so_far - own;
  for (u32 other = 0; other < WARPS; other++) row += lower_of_warp[other] + (other < warp ? own_of_warp[other] : 0);

  if (threadIdx.x == 0) {
    offsets[expert] = row;
    if (expert == gridDim.x - 1) offsets[expert + 1] = count;
  }
  for (u32 assignment = first; own > 0; assignment++) {
    if (ids[assignment] != expert) continue;
    rows[assignment] = row;
    tokens[row] = assignment / top_k;
    row++;
    own--;
  }
}
