// The elementwise kernels, in which no thread needs another. Each takes eight neighbouring values of one row.
#include "tensor.cuh"

// out = x + addend, where the addend has as many rows as x, or one, or none.
extern "C" __global__ void add(Shape shape, Tensor out, Tensor x, Tensor addend, u64 addend_rows) {
  Cell c(shape);
  if (!c.count) return;
  Vec8 sum = x.load(x.index(c.row, c.col), c.count);
  if (addend_rows) {
    Vec8 more = addend.load(addend.index(addend_rows == 1 ? 0 : c.row, c.col), c.count);
    EACH(i, 8) sum[i] += more[i];
  }
  out.store(out.index(c.row, c.col), c.count, sum);
}

extern "C" __global__ void scale(Shape shape, Tensor x, float factor) {
  Cell c(shape);
  if (!c.count) return;
  Vec8 values = x.load(c.at, c.count);
  EACH(i, 8) values[i] *= factor;
  x.store(c.at, c.count, values);
}

extern "C" __global__ void soft_cap(Shape shape, Tensor x, float cap) {
  Cell c(shape);
  if (!c.count) return;
  Vec8 values = x.load(c.at, c.count);
  EACH(i, 8) values[i] = cap * tanh_by_sigmoid(values[i] / cap);
  x.store(c.at, c.count, values);
}

struct CopyArgs {
  Shape shape;
  Tensor out, x;
};

// The blocks with one x index share that entry of `copies`.
extern "C" __global__ void copy_many(const CopyArgs* copies) {
  CopyArgs copy = copies[blockIdx.x];
  u64 per_row = (copy.shape.cols + 7) / 8;
  for (u64 cell = blockIdx.y * blockDim.x + threadIdx.x; cell < copy.shape.rows * per_row;
       cell += gridDim.y * blockDim.x) {
    u64 row = cell / per_row, col = cell % per_row * 8;
    int count = within(col, copy.shape.cols);
    copy.out.store(copy.out.index(row, col), count, copy.x.load(copy.x.index(row, col), count));
  }
}

extern "C" __global__ void gather(Shape shape, Tensor out, Tensor table, const u32* ids) {
  Cell c(shape);
  if (c.count) out.store(out.index(c.row, c.col), c.count, table.load(table.index(ids[c.row], c.col), c.count));
}

extern "C" __global__ void scatter(Shape shape, Tensor out, Tensor rows, const u32* ids) {
  Cell c(shape);
  if (c.count) out.store(out.index(ids[c.row], c.col), c.count, rows.load(rows.index(c.row, c.col), c.count));
}

// This is MurmurHash3's finalizer. The masks must be the same as those of `Dropout` in src/dropout.rs.
__device__ inline u32 murmur_mix(u32 x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

extern "C" __global__ void dropout(Shape shape, Tensor out, Tensor x, const u32* seeds, u32 salt, u32 threshold,
                                   float kept_scale, u32 add) {
  Cell c(shape);
  if (!c.count) return;
  u32 stream = murmur_mix(seeds[c.row] ^ murmur_mix(salt));
  Vec8 values = x.load(c.at, c.count);
  EACH(i, 8) values[i] *= murmur_mix(stream + u32(c.col + i) * 0x9e3779b9u) >= threshold ? kept_scale : 0.0f;
  out.store_or_add(c.at, c.count, values, add);
}

// The noise must be the same as that of `UniformNoise` in src/dropout.rs.
extern "C" __global__ void add_noise(Shape shape, Tensor x, const u32* seeds, u32 salt, float bound) {
  Cell c(shape);
  if (!c.count) return;
  u32 stream = murmur_mix(seeds[c.row] ^ murmur_mix(salt));
  Vec8 values = x.load(c.at, c.count);
  EACH(i, 8) {
    u32 top_bits = murmur_mix(stream + u32(c.col + i) * 0x9e3779b9u) >> 8;
    values[i] += (float(top_bits) * (1.0f / 8388608.0f) - 1.0f) * bound;
  }
  x.store(c.at, c.count, values);
}

struct AdamWCoefficients {
  float decay, step_size, sqrt_bias_correction, epsilon, betas[2], one_minus_betas[2];
};

// Takes one optimizer step. Without clipping, `max_norm` is infinite.
extern "C" __global__ void adamw(Shape shape, Tensor values, Tensor grads, Tensor first, Tensor second,
                                 const float* squared_norm, float max_norm, AdamWCoefficients k) {
  Cell c(shape);
  if (!c.count || !isfinite(*squared_norm)) return;
  float clip = fminf(max_norm / (sqrtf(*squared_norm) + 1e-6f), 1.0f);
  Vec8 x = values.load(c.at, c.count), g = grads.load(c.at, c.count);
  Vec8 m = first.load(c.at, c.count), v = second.load(c.at, c.count);
  EACH(i, 8) {
    float grad = g[i] * clip;
    m[i] = k.betas[0] * m[i] + k.one_minus_betas[0] * grad;
    v[i] = k.betas[1] * v[i] + k.one_minus_betas[1] * grad * grad;
    x[i] = x[i] * k.decay - k.step_size * m[i] / (sqrtf(v[i]) / k.sqrt_bias_correction + k.epsilon);
  }
  values.store(c.at, c.count, x);
  first.store(c.at, c.count, m);
  second.store(c.at, c.count, v);
}
