// Reads the values of a quantized matrix. src/quantized.rs defines the layouts.
#pragma once
#include "tensor.cuh"

enum Quantization : u32 { INT8, NF4, NF4_DOUBLE, MXFP4, FP8 };
enum Rounding : u32 { ROUND_TO_F32, ROUND_TO_BF16, ROUND_TO_F16 };

// Runs a statement in which the constant KIND has the value of `kind`.
#define WITH_KIND(kind, ...)                    \
  do {                                          \
    if ((kind) == INT8) {                       \
      constexpr Quantization KIND = INT8;       \
      __VA_ARGS__;                              \
    } else if ((kind) == NF4) {                 \
      constexpr Quantization KIND = NF4;        \
      __VA_ARGS__;                              \
    } else if ((kind) == NF4_DOUBLE) {          \
      constexpr Quantization KIND = NF4_DOUBLE; \
      __VA_ARGS__;                              \
    } else if ((kind) == MXFP4) {               \
      constexpr Quantization KIND = MXFP4;      \
      __VA_ARGS__;                              \
    } else {                                    \
      constexpr Quantization KIND = FP8;        \
      __VA_ARGS__;                              \
    }                                           \
  } while (false)

__device__ constexpr bool is_nf4(Quantization kind) { return kind == NF4 || kind == NF4_DOUBLE; }
__device__ constexpr int codes_per_word(Quantization kind) { return kind == INT8 || kind == FP8 ? 4 : 8; }

// The values of an NF4 block share a scale. A group holds its blocks' codes, and then their scales. A group of any
// other kind is one row.
constexpr u32 BLOCK_VALUES = 64, GROUP_BLOCKS = 256, GROUP_VALUES = BLOCK_VALUES * GROUP_BLOCKS;
constexpr u32 MXFP4_BLOCK_VALUES = 32;

__device__ const float NF4_LEVELS[16] = {
    -1.0f,      -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
    0.0795803f, 0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,   1.0f};

__device__ const float E2M1_LEVELS[16] = {0.0f,  0.5f,  1.0f,  1.5f,  2.0f,  3.0f,  4.0f,  6.0f,
                                          -0.0f, -0.5f, -1.0f, -1.5f, -2.0f, -3.0f, -4.0f, -6.0f};

__device__ const float DECADES[7] = {1e-6f, 1e-5f, 1e-4f, 1e-3f, 1e-2f, 1e-1f, 1.0f};

// Returns the point that lies `share` of the way from 0.1 to 1, as `torch.linspace` rounds it.
__device__ inline float decade_boundary(float share) {
  constexpr float LENGTH = 1.0f - 0.1f;
  return share < 0.5f ? fmaf(LENGTH, share, 0.1f) : fmaf(LENGTH, share - 1.0f, 1.0f);
}

// Decodes a value of bitsandbytes' dynamic 8-bit type, to the last bit.
__device__ inline float dynamic_level(u32 code) {
  u32 rank = code > 127 ? code - 127 : 127 - code;
  // The exponent of the rank is its decade, and the mantissa is its place in that decade.
  u32 bits = __float_as_uint(float(rank | (rank == 0)));
  u32 decade = (bits >> 23) - 127;
  float step = __uint_as_float((127 - decade) << 23);
  float share = __uint_as_float((bits & 0x7fffff) | 0x3f800000) - 1.0f;
  float middle = (decade_boundary(share) + decade_boundary(share + step)) * 0.5f;
  float level = middle * DECADES[decade < 6 ? decade : 6];
  return code == 255 ? 1.0f : code == 127 ? 0.0f : code > 127 ? level : -level;
}

// Decodes the E4M3 in the highest byte of `word`. Its bits move to their places in an f32, where subnormals stay
// subnormal, and the factor makes up for the larger bias of the exponent.
__device__ inline float e4m3_level(u32 word) {
  return __uint_as_float(u32(int(word) >> 4) & 0x87f00000) * __uint_as_float((127 + 120) << 23);
}

// A scale as it is stored. Loading it and decoding it are separate steps, so that many loads can be in flight.
template <Quantization KIND>
struct StoredScale {
  // The scale itself. Under double quantization, it is the spread of the group's magnitudes around `mean`.
  float magnitude;
  float mean;
  // The byte of a block, in NF4_DOUBLE and MXFP4.
  u32 code;

  __device__ float decode() const {
    if (KIND == INT8) return magnitude / 127.0f;
    if (KIND == MXFP4) return __uint_as_float(code == 0 ? 1u << 22 : code << 23);
    // bitsandbytes rounds the product before it adds the mean. A compiler would fuse a plain product with the sum.
    if (KIND == NF4_DOUBLE) return fmaf(dynamic_level(code), magnitude, 0.0f) + mean;
    return magnitude;
  }
};

// Returns the level of the `index`-th code in `word`. `levels` are those of a 4-bit code.
template <Quantization KIND>
__device__ inline float level_in(u32 word, int index, const float* levels) {
  if (KIND == INT8) return float(static_cast<signed char>(word >> (8 * index)));
  if (KIND == FP8) return e4m3_level(word << (24 - 8 * index));
  // The first code of a byte is its low nibble in MXFP4, and its high nibble in NF4.
  return levels[(word >> (4 * (KIND == MXFP4 ? index : index ^ 1))) & 15];
}

// Copies the levels of a 4-bit code to the start of shared memory, where a warp looks up any 32 of them at once. The
// whole block must call this function.
template <Quantization KIND>
__device__ inline const float* share_levels() {
  float* levels = reinterpret_cast<float*>(shared_memory());
  if (threadIdx.x < 16) levels[threadIdx.x] = (KIND == MXFP4 ? E2M1_LEVELS : NF4_LEVELS)[threadIdx.x];
  __syncthreads();
  return levels;
}

// A range of the rows and the columns of a quantized matrix. src/cuda/quantized.rs declares the same layout.
struct QuantizedMatrix {
  // The group that holds the first value.
  const unsigned char* stored;
  u32 rows, cols;
  // The length of a stored row, in values.
  u32 stride;
  // The number of values in the first group that come before the first value.
  u32 skipped;
  // The size of a group, and that of the codes at its start.
  u32 group_bytes, code_bytes;
  // A block of FP8 has 2 to the power of this many columns.
  u32 block_log2;
  Rounding rounding;
  Quantization kind;

  // Returns the address of the byte that holds a value's code.
  template <Quantization KIND>
  __device__ const unsigned char* code_address(u32 row, u32 col) const {
    if (!is_nf4(KIND)) return stored + u64(row) * group_bytes + (skipped + col) / (codes_per_word(KIND) / 4);
    u64 at = u64(row) * stride + skipped + col;
    return stored + at / GROUP_VALUES * group_bytes + at % GROUP_VALUES / 2;
  }

  // Loads the scale that applies to a value.
  template <Quantization KIND>
  __device__ StoredScale<KIND> load_scale(u32 row, u32 col) const {
    if (!is_nf4(KIND)) {
      const unsigned char* scales = stored + u64(row) * group_bytes + code_bytes;
      if (KIND == MXFP4) return {0.0f, 0.0f, scales[(skipped + col) / MXFP4_BLOCK_VALUES]};
      u32 block = KIND == FP8 ? (skipped + col) >> block_log2 : 0;
      return {reinterpret_cast<const float*>(scales)[block], 0.0f, 0};
    }
    u64 at = u64(row) * stride + skipped + col;
    const unsigned char* scales = stored + at / GROUP_VALUES * group_bytes + GROUP_VALUES / 2;
    u32 block = at % GROUP_VALUES / BLOCK_VALUES;
    if (KIND == NF4) return {reinterpret_cast<const float*>(scales)[block], 0.0f, 0};
    const float* trailer = reinterpret_cast<const float*>(scales + GROUP_BLOCKS);
    return {trailer[0], trailer[1], scales[block]};
  }

  // Rounds the product of a level and its scale to the matrix's type, as `Rounding::apply` does.
  __device__ float rounded(float product) const {
    if (rounding == ROUND_TO_F32) return product;
    if (rounding == ROUND_TO_BF16) return __uint_as_float(bf16_pair(0.0f, product));
    u32 bits = __float_as_uint(product);
    u32 exponent = bits & 0x7f800000;
    constexpr u32 LEAST_EXPONENT = (127 - 14) << 23;
    float addend = __uint_as_float((exponent > LEAST_EXPONENT ? exponent : LEAST_EXPONENT) + (13 << 23));
    float magnitude = __uint_as_float(bits & 0x7fffffff) + addend - addend;
    return __uint_as_float(__float_as_uint(magnitude) | (bits & 0x80000000));
  }

  // Returns one value, wherever it lies in its byte and its block.
  template <Quantization KIND>
  __device__ float value(u32 row, u32 col) const {
    u32 in_group = (is_nf4(KIND) ? row * stride : 0) + skipped + col;
    int in_byte = in_group % (codes_per_word(KIND) / 4);
    float level = level_in<KIND>(*code_address<KIND>(row, col), in_byte, KIND == MXFP4 ? E2M1_LEVELS : NF4_LEVELS);
    return rounded(level * load_scale<KIND>(row, col).decode());
  }
};
