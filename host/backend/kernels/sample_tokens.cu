// Samples a token for each row of logits, with temperature, top-k and top-p. src/decoding.rs says what it computes.
// A block takes one row.
#include "tensor.cuh"

// src/cuda/decoding.rs has the same numbers of threads and bins.
constexpr u32 THREADS = 256, DIGIT_BITS = 6, BINS = 1 << DIGIT_BITS;

// A weight is from zero to one, so it has this many bits. Such floats have the same order as their bits.
constexpr u32 WEIGHT_BITS = 30;

// A thread has this many loads in flight during a pass over the logits.
constexpr int LOADS = 16;

// The search for the sampled id first finds a run of this many ids. src/cuda/decoding.rs has the same number.
constexpr u32 RUN = 32 * LOADS;

// Calls `visit(id, logit)` for the ids `first + i · step` that are below `end`, where i is below LOADS.
template <class Visit>
__device__ inline void visit_some(const float* logits, u32 first, u32 step, u32 end, Visit visit) {
  float loaded[LOADS];
  EACH(i, LOADS) loaded[i] = first + i * step < end ? logits[first + i * step] : 0.0f;
  EACH(i, LOADS) if (first + i * step < end) visit(first + i * step, loaded[i]);
}

// Makes one pass: calls `visit(id, logit)` for this thread's share of the ids below `end`.
template <class Visit>
__device__ inline void visit_all(const float* logits, u32 end, Visit visit) {
  for (u32 first = threadIdx.x; first < end; first += LOADS * THREADS) visit_some(logits, first, THREADS, end, visit);
}

// One row's sampling weights, which are computed on demand. Those below `threshold` count as zero.
struct Weights {
  const float* logits;
  u32 allowed;
  float highest, inverse_temperature, threshold;

  __device__ float of(float logit) const {
    float weight = expf((logit - highest) * inverse_temperature);
    return weight >= threshold ? weight : 0.0f;
  }
};

// What a histogram adds up: top-k counts the weights, and top-p sums them. A count is exact in f32.
enum Measure { COUNT, MASS };

// Returns a histogram in shared memory of the digit at `shift`, over the weights whose higher bits are those of
// `prefix`. Each thread fills bins of its own, and these are then added in a fixed order, so it needs no atomics.
__device__ inline const float* histogram(const Weights& weights, Measure measure, u32 prefix, u32 shift) {
  float* totals = reinterpret_cast<float*>(shared_memory());
  float* own_bins = totals + BINS;  // [BINS, THREADS]
  for (u32 bin = 0; bin < BINS; bin++) own_bins[bin * THREADS + threadIdx.x] = 0.0f;
  visit_all(weights.logits, weights.allowed, [&](u32, float logit) {
    float weight = weights.of(logit);
    u32 bin = (__float_as_uint(weight) ^ prefix) >> shift;
    if (bin < BINS) own_bins[bin * THREADS + threadIdx.x] += measure == COUNT ? 1.0f : weight;
  });
  __syncthreads();

  // Neighbouring threads add up the parts of one bin. Each starts at another bank of shared memory.
  constexpr u32 PARTS = THREADS / BINS;
  float sum = 0.0f;
  for (u32 i = 0; i < BINS; i++) sum += own_bins[threadIdx.x * BINS + (threadIdx.x + i) % BINS];
  sum = warp_sum(sum, PARTS);
  if (threadIdx.x % PARTS == 0) totals[threadIdx.x / PARTS] = sum;
  __syncthreads();
  return totals;
}

// Returns a threshold that keeps the fewest weights whose measure is at least `wanted`. A wanted MASS is a share of the
// total. This is a radix select, which makes a pass for each digit of the threshold, from the highest down.
__device__ inline float find_threshold(const Weights& weights, Measure measure, float wanted) {
  u32 prefix = 0;
  // The measure of the weights that are above all those that start with `prefix`.
  float above = 0.0f;
  for (int shift = WEIGHT_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    const float* bins = histogram(weights, measure, prefix, shift);
    if (measure == MASS && shift == WEIGHT_BITS - DIGIT_BITS) {
      float total = 0.0f;
      for (int bin = BINS - 1; bin >= 0; bin--) total += bins[bin];
      wanted *= total;
    }
    // If rounding leaves the bins just short of `wanted`, this ends at the lowest that is not empty.
    u32 digit = 0;
    float reached = above;
    for (int bin = BINS - 1; bin >= 0; bin--) {
      if (bins[bin] == 0.0f) continue;
      digit = bin;
      above = reached;
      reached += bins[bin];
      if (reached >= wanted) break;
    }
    prefix |= digit << shift;
    // If exactly the wanted number reach the threshold so far, its lower digits do not matter.
    if (measure == COUNT && reached == wanted) break;
  }
  __syncthreads();
  return __uint_as_float(prefix);
}

// Returns the index at which the running sum of `weights` passes `rest`, or else the index of the last positive weight.
// It subtracts the weights before that index from `rest`.
__device__ inline u32 inverse_cdf(const float* weights, u32 count, float& rest) {
  u32 found = 0;
  float left = rest;
  for (u32 index = 0; index < count; index++) {
    float weight = weights[index];
    if (weight > 0.0f && left >= 0.0f) {
      found = index;
      rest = left;
      left -= weight;
    }
  }
  return found;
}

// Returns the id at which the running sum of the weights passes `uniform` times their total. Only the first warp gets
// the result.
__device__ inline u32 draw(const Weights& weights, float uniform) {
  float* run_weights = reinterpret_cast<float*>(shared_memory());
  float* run_sums = run_weights + RUN;
  u32 runs = (weights.allowed + RUN - 1) / RUN;
  for (u32 run = threadIdx.x / 32; run < runs; run += THREADS / 32) {
    float sum = 0.0f;
    auto add = [&](u32, float logit) { sum += weights.of(logit); };
    visit_some(weights.logits, run * RUN + threadIdx.x % 32, 32, weights.allowed, add);
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) run_sums[run] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return 0;

  float total = 0.0f;
  for (u32 run = 0; run < runs; run++) total += run_sums[run];
  float rest = uniform * total;
  u32 first = RUN * inverse_cdf(run_sums, runs, rest);
  auto keep = [&](u32 id, float logit) { run_weights[id - first] = weights.of(logit); };
  visit_some(weights.logits, first + threadIdx.x, 32, weights.allowed, keep);
  warp_barrier();
  return first + inverse_cdf(run_weights, weights.allowed - first < RUN ? weights.allowed - first : RUN, rest);
}

// `top_k` is zero if it leaves nothing out.
extern "C" __global__ void sample_tokens(const float* all_logits, const float* uniforms, float* out, u32 vocab,
                                         u32 allowed, float temperature, u32 top_k, float top_p) {
  const float* logits = all_logits + u64(blockIdx.x) * vocab;
  float highest = MINUS_INFINITY;
  float highest_allowed = MINUS_INFINITY;
  visit_all(logits, vocab, [&](u32 id, float logit) {
    highest = fmaxf(highest, logit);
    if (id < allowed) highest_allowed = fmaxf(highest_allowed, logit);
  });
  highest = block_max(highest);
  highest_allowed = block_max(highest_allowed);

  float sum = 0.0f;
  // An id is exact in f32.
  float first_highest = float(allowed - 1);
  visit_all(logits, vocab, [&](u32 id, float logit) {
    sum += expf(logit - highest);
    if (logit == highest_allowed) first_highest = fminf(first_highest, float(id));
  });
  sum = block_sum(sum);

  u32 chosen;
  if (temperature == 0.0f) {
    chosen = u32(-block_max(-first_highest));
  } else {
    Weights weights{logits, allowed, highest_allowed, 1.0f / temperature, 0.0f};
    if (top_k) weights.threshold = find_threshold(weights, COUNT, float(top_k));
    if (top_p < 1.0f) weights.threshold = fmaxf(weights.threshold, find_threshold(weights, MASS, top_p));
    chosen = draw(weights, uniforms[blockIdx.x]);
  }
  if (threadIdx.x > 0) return;
  out[2 * blockIdx.x] = float(chosen);
  out[2 * blockIdx.x + 1] = logits[chosen] - highest - logf(sum);
}
