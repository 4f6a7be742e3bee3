// Reads the values of a quantized matrix. src/quantized.rs defines the layouts.
#pragma once
#include "tensor.cuh"

enum Quantization : u32 { INT8, NF4, NF4_DOUBLE };

// The values of an NF4 block share a scale. A group holds its blocks' codes, and then their scales.
constexpr u32 BLOCK_VALUES = 64, GROUP_BLOCKS = 256, GROUP_VALUES = BLOCK_VALUES * GROUP_BLOCKS, TRAILER_BYTES = 16;

__device__ const float NF4_LEVELS[16] = {
    -1.0f,      -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
    0.0795803f, 0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,   1.0f};

__device__ const float DECADES[7] = {1e-6f, 1e-5f, 1e-4f, 1e-3f, 1e-2f, 1e-1f, 1.0f};

// Decodes a value of bitsandbytes' dynamic 8-bit type.
__device__ inline float dynamic_level(u32 code) {
  u32 rank = code > 127 ? code - 127 : 127 - code;
  // The exponent of the rank is its decade, and the mantissa is its place in that decade.
  u32 bits = __float_as_uint(float(rank | (rank == 0)));
  u32 decade = (bits >> 23) - 127;
  float half_step = __uint_as_float((126 - decade) << 23);
  float share = __uint_as_float((bits & 0x7fffff) | 0x3f800000) - 1.0f + half_step;
  float level = (0.1f + 0.9f * share) * DECADES[decade < 6 ? decade : 6];
  return code == 255 ? 1.0f : code == 127 ? 0.0f : code > 127 ? level : -level;
}

// A scale as it is stored. Loading it and decoding it are separate steps, so that many loads can be in flight.
template <Quantization KIND>
struct StoredScale {
  // The largest magnitude. Under double quantization, it is the spread of the group's magnitudes around `mean`.
  float magnitude;
  float mean;
  u32 code;

  __device__ float decode() const {
    if (KIND == INT8) return magnitude / 127.0f;
    return KIND == NF4 ? magnitude : dynamic_level(code) * magnitude + mean;
  }
};

// A range of the rows and the columns of a quantized matrix. src/cuda/quantized.rs declares the same layout.
struct QuantizedMatrix {
  // The group that holds the first value.
  const unsigned char* stored;
  u32 rows, cols;
  // The length of a stored row, in values.
  u32 stride;
  // The number of values in the first group that come before the first value.
  u32 skipped;
  u32 group_bytes;
  Quantization kind;

  // Returns the address of the byte that holds a value's code.
  template <Quantization KIND>
  __device__ const unsigned char* code_address(u32 row, u32 col) const {
    if (KIND == INT8) return stored + u64(row) * group_bytes + skipped + col;
    u64 at = u64(row) * stride + skipped + col;
    return stored + at / GROUP_VALUES * group_bytes + at % GROUP_VALUES / 2;
  }

  // Loads the scale that applies to a value.
  template <Quantization KIND>
  __device__ StoredScale<KIND> load_scale(u32 row, u32 col) const {
    if (KIND == INT8) {
      const unsigned char* trailer = stored + u64(row + 1) * group_bytes - TRAILER_BYTES;
      return {*reinterpret_cast<const float*>(trailer), 0.0f, 0};
    }
    u64 at = u64(row) * stride + skipped + col;
    const unsigned char* scales = stored + at / GROUP_VALUES * group_bytes + GROUP_VALUES / 2;
    u32 block = at % GROUP_VALUES / BLOCK_VALUES;
    if (KIND == NF4) return {reinterpret_cast<const float*>(scales)[block], 0.0f, 0};
    const float* trailer = reinterpret_cast<const float*>(scales + GROUP_BLOCKS);
    return {trailer[0], trailer[1], scales[block]};
  }

  // Returns one value, wherever it lies in its byte and its block.
  template <Quantization KIND>
  __device__ float value(u32 row, u32 col) const {
    u32 byte = *code_address<KIND>(row, col);
    u32 nibble = (row * stride + skipped + col) % 2 == 0 ? byte >> 4 : byte & 15;
    float level = KIND == INT8 ? float(static_cast<signed char>(byte)) : NF4_LEVELS[nibble];
    return level * load_scale<KIND>(row, col).decode();
  }
};

// Copies the NF4 levels to the start of shared memory, where a warp looks up any 32 of them at once. The whole block
// must call this function.
__device__ inline const float* share_nf4_levels() {
  float* levels = reinterpret_cast<float*>(shared_memory());
  if (threadIdx.x < 16) levels[threadIdx.x] = NF4_LEVELS[threadIdx.x];
  __syncthreads();
  return levels;
}

// Returns the level of the `index`-th code in `word`, which holds four Int8 codes or eight NF4 codes.
template <Quantization KIND>
__device__ inline float level_in(u32 word, int index, const float* nf4_levels) {
  if (KIND == INT8) return float(static_cast<signed char>(word >> (8 * index)));
  // The first code of a byte is its high nibble.
  return nf4_levels[(word >> (4 * (index ^ 1))) & 15];
}
