// Dequantizes rows of a matrix for cuBLAS. src/quantized.rs defines the layouts.
#include "tensor.cuh"

enum Quantization : u32 { INT8, NF4, NF4_DOUBLE };

constexpr u32 BLOCK = 64, BLOCKS = 256, VALUES = BLOCK * BLOCKS, TRAILER = 16;

__device__ const float NF4_LEVELS[16] = {
    -1.0f,      -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
    0.0795803f, 0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,   1.0f};

__device__ const float DECADES[7] = {1e-6f, 1e-5f, 1e-4f, 1e-3f, 1e-2f, 1e-1f, 1.0f};

// Decodes a value of bitsandbytes' dynamic 8-bit type.
__device__ inline float dynamic_level(u32 code) {
  if (code == 127 || code == 255) return code == 255;
  u32 rank = code > 127 ? code - 127 : 127 - code, decade = (__float_as_uint(float(rank)) >> 23) - 127;
  float level = (0.1f + 0.9f * (float(rank - (1u << decade)) + 0.5f) / float(1u << decade)) * DECADES[decade];
  return code > 127 ? level : -level;
}

__device__ inline float block_scale(const unsigned char* group, u32 block, Quantization kind) {
  const unsigned char* scales = group + VALUES / 2;
  if (kind == NF4) return reinterpret_cast<const float*>(scales)[block];
  const float* trailer = reinterpret_cast<const float*>(scales + BLOCKS);
  return dynamic_level(scales[block]) * trailer[0] + trailer[1];
}

// `skipped` values of the stored matrix come before the first of `out`.
extern "C" __global__ void dequantize(Shape shape, Tensor out, const unsigned char* stored, Quantization kind,
                                      u64 group_bytes, u64 skipped) {
  Cell c(shape);
  if (!c.count) return;
  Vec8 x;
  u64 first = skipped + c.at;
  if (kind == INT8) {
    // Rows are padded, so all eight codes are there.
    const unsigned char* group = stored + (skipped / shape.cols + c.row) * group_bytes;
    float scale = *reinterpret_cast<const float*>(group + group_bytes - TRAILER) / 127.0f;
    u64 codes = *reinterpret_cast<const u64*>(group + c.col);
    EACH(i, 8) x[i] = float(static_cast<signed char>(codes >> (8 * i))) * scale;
  } else if (first % 8 == 0) {
    const unsigned char* group = stored + first / VALUES * group_bytes;
    float scale = block_scale(group, first % VALUES / BLOCK, kind);
    u32 codes = *reinterpret_cast<const u32*>(group + first % VALUES / 2);
    EACH(i, 8) x[i] = NF4_LEVELS[(codes >> (4 * (i ^ 1))) & 15] * scale;
  } else {
    EACH(i, 8) {
      u64 at = first + (i < c.count ? i : 0);
      const unsigned char* group = stored + at / VALUES * group_bytes;
      x[i] = NF4_LEVELS[(group[at % VALUES / 2] >> (at % 2 ? 0 : 4)) & 15] * block_scale(group, at % VALUES / BLOCK, kind);
    }
  }
  out.store(c.at, c.count, x);
}
