// The kernels on rows of logits: cross-entropy with one or several targets, and the likeliest tokens. src/loss.rs says
// what they compute. A block takes one row.
#include "rows.cuh"

// The maximum of no values. It is finite, because -∞ minus -∞ would be NaN.
constexpr float LOWEST = -3e38f;

// Applies the soft cap to `logits`, unless `cap` is zero, and returns each one's derivative.
__device__ inline Vec8 apply_cap(Vec8& logits, float cap) {
  Vec8 slopes;
  EACH(i, 8) slopes[i] = 1.0f;
  if (cap == 0.0f) return slopes;
  EACH(i, 8) {
    float share = tanh_by_sigmoid(logits[i] / cap);
    logits[i] = cap * share;
    slopes[i] = 1.0f - share * share;
  }
  return slopes;
}

// Returns the shared memory that follows the floats of `block_reduce`, of which a launch has eight.
__device__ inline char* own_shared_memory() { return shared_memory() + 8 * sizeof(float); }

// softmax(cap(logits) / temperature) of the block's row. Every thread must construct it.
struct RowSoftmax {
  float inverse_temperature, cap, highest, sum;

  // Each thread takes an online softmax over its own values, so that one pass gives both the maximum and the sum.
  __device__ RowSoftmax(Tensor logits, u64 cols, float inverse_temperature, float cap)
      : inverse_temperature(inverse_temperature), cap(cap) {
    u64 row = blockIdx.x * cols;
    float own_highest = LOWEST, own_sum = 0.0f;
    EACH_RUN(col, cols) {
      Vec8 x = logits.load(row + col, within(col, cols));
      apply_cap(x, cap);
      float before = own_highest;
      EACH(i, 8) if (col + i < cols) own_highest = fmaxf(own_highest, x[i]);
      own_sum *= expf((before - own_highest) * inverse_temperature);
      EACH(i, 8) if (col + i < cols) own_sum += expf((x[i] - own_highest) * inverse_temperature);
    }
    highest = block_max(own_highest);
    sum = block_sum(own_sum * expf((own_highest - highest) * inverse_temperature));
  }

  __device__ float log_prob(float capped) const { return (capped - highest) * inverse_temperature - logf(sum); }

  // Returns weight · softmax for one value. With the slope of the cap in its weight, that is the gradient for an id
  // that is no target.
  __device__ float weighted(float capped, float weight) const {
    return weight / sum * expf((capped - highest) * inverse_temperature);
  }
};

extern "C" __global__ void cross_entropy(u64 cols, Tensor logits, const u32* targets, Tensor weights,
                                         Tensor log_probs, float inverse_temperature, float cap) {
  u64 row = blockIdx.x * cols, target = targets[blockIdx.x];
  float weight = inverse_temperature * weights.get(blockIdx.x);
  RowSoftmax softmax(logits, cols, inverse_temperature, cap);

  EACH_RUN(col, cols) {
    Vec8 x = logits.load(row + col, within(col, cols));
    Vec8 slopes = apply_cap(x, cap);
    EACH(i, 8) {
      if (col + i == target) {
        float log_prob = softmax.log_prob(x[i]);
        log_probs.set(blockIdx.x, log_prob);
        x[i] = slopes[i] * weight * expm1f(log_prob);
      } else {
        x[i] = softmax.weighted(x[i], slopes[i] * weight);
      }
    }
    logits.store(row + col, within(col, cols), x);
  }
}

// Applies the soft cap to one logit, unless `cap` is zero, and returns its derivative.
__device__ inline float apply_cap(float& logit, float cap) {
  if (cap == 0.0f) return 1.0f;
  float share = tanh_by_sigmoid(logit / cap);
  logit = cap * share;
  return 1.0f - share * share;
}

// Each row has `count` targets. Their gradients wait in shared memory while the rest of the row is written.
extern "C" __global__ void soft_cross_entropy(u64 cols, Tensor logits, const u32* all_targets, const float* all_weights,
                                              float* log_probs, u32 count, float inverse_temperature, float cap) {
  u64 row = blockIdx.x * cols, first = u64(blockIdx.x) * count;
  const u32* targets = all_targets + first;
  const float* weights = all_weights + first;
  float* target_grads = reinterpret_cast<float*>(own_shared_memory());
  RowSoftmax softmax(logits, cols, inverse_temperature, cap);

  float total_weight = 0.0f;
  for (u32 index = 0; index < count; index++) total_weight += weights[index];

  for (u32 index = threadIdx.x; index < count; index += blockDim.x) {
    float own_weight = 0.0f;
    for (u32 other = 0; other < count; other++) {
      if (targets[other] == targets[index]) own_weight += weights[other];
    }
    float logit = logits.get(row + targets[index]);
    float slope = apply_cap(logit, cap);
    float log_prob = softmax.log_prob(logit);
    log_probs[first + index] = log_prob;
    // This form keeps its precision when one target has all the weight and nearly all the probability.
    float grad = own_weight * expm1f(log_prob) + (total_weight - own_weight) * expf(log_prob);
    target_grads[index] = slope * inverse_temperature * grad;
  }
  __syncthreads();

  EACH_RUN(col, cols) {
    Vec8 x = logits.load(row + col, within(col, cols));
    Vec8 slopes = apply_cap(x, cap);
    EACH(i, 8) x[i] = softmax.weighted(x[i], slopes[i] * inverse_temperature * total_weight);
    logits.store(row + col, within(col, cols), x);
  }
  __syncthreads();

  // A target may be repeated, so one thread writes them all.
  if (threadIdx.x > 0) return;
  for (u32 index = 0; index < count; index++) logits.set(row + targets[index], target_grads[index]);
}

// Returns a key that is larger for a larger logit, and among equal logits for a lower id. No key is 0.
__device__ inline u64 rank_key(float logit, u32 id) {
  u32 bits = logit == 0.0f ? 0u : __float_as_uint(logit);
  u32 ordered = bits >> 31 ? ~bits : bits | 0x80000000u;
  return u64(ordered) << 32 | ~id;
}

__device__ inline u32 id_of(u64 key) { return ~u32(key); }

// Returns the largest key up to `ceiling` among the runs of eight logits that start at `first`, `first + step` and so
// on, or 0 if there is none.
__device__ inline u64 largest_key(Tensor logits, u64 cols, u64 first, u64 step, u64 ceiling) {
  u64 largest = 0;
  for (u64 col = first; col < cols; col += step) {
    Vec8 x = logits.load(blockIdx.x * cols + col, within(col, cols));
    EACH(i, 8) {
      u64 key = rank_key(x[i], u32(col) + i);
      if (col + i < cols && key <= ceiling && key > largest) largest = key;
    }
  }
  return largest;
}

// Gives every thread the largest of the block's keys.
__device__ inline u64 block_largest(u64 key) {
  for (int mask = 16; mask > 0; mask /= 2) {
    int lane = threadIdx.x % 32 ^ mask;
    u32 high = shuffle(u32(key >> 32), lane);
    u32 low = shuffle(u32(key), lane);
    u64 other = u64(high) << 32 | low;
    if (other > key) key = other;
  }
  u64* of_warp = reinterpret_cast<u64*>(own_shared_memory());
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = key;
  __syncthreads();
  for (u32 warp = 0; warp < blockDim.x / 32; warp++) {
    if (of_warp[warp] > key) key = of_warp[warp];
  }
  __syncthreads();
  return key;
}

// Each thread holds the largest key that is left in its own share of the row. After a round, the whole block searches
// the winner's share for its next key. So a round reads only one thread's share of the row.
extern "C" __global__ void top_log_probs(u64 cols, Tensor logits, u32* ids, float* log_probs, u32 count,
                                         float inverse_temperature, float cap) {
  u64 first = u64(blockIdx.x) * count, step = blockDim.x * 8;
  RowSoftmax softmax(logits, cols, inverse_temperature, cap);

  u64 own_key = largest_key(logits, cols, threadIdx.x * 8, step, ~0ull);
  for (u32 rank = 0; rank < count; rank++) {
    u64 key = block_largest(own_key);
    u32 id = id_of(key);
    u32 winner = id / 8 % blockDim.x;
    if (threadIdx.x == winner) {
      float logit = logits.get(blockIdx.x * cols + id);
      apply_cap(logit, cap);
      ids[first + rank] = id;
      log_probs[first + rank] = softmax.log_prob(logit);
    }
    u64 next_key = largest_key(logits, cols, winner * 8 + threadIdx.x * step, blockDim.x * step, key - 1);
    next_key = block_largest(next_key);
    if (threadIdx.x == winner) own_key = next_key;
  }
}
