// Dequantizes a matrix for cuBLAS.
#include "quantized.cuh"

// A thread takes this many runs of eight values. Their codes are so small that memory is kept busy only if the loads of
// several runs are in flight together. src/cuda/quantized.rs has the same constant.
constexpr int RUNS = 4;

// The place of one of this thread's runs. Neighbouring threads take neighbouring runs.
struct Run {
  u32 row, col;
  // The number of values in the run. It is zero past the end of the matrix.
  int count;
};

__device__ inline Run run_of_thread(const QuantizedMatrix& from, int index) {
  u32 runs_per_row = (from.cols + 7) / 8;
  u32 run = (blockIdx.x * RUNS + index) * blockDim.x + threadIdx.x;
  u32 row = run / runs_per_row;
  u32 col = run % runs_per_row * 8;
  // A run past the end points at the first value, so that loading it is harmless.
  return row < from.rows ? Run{row, col, within(col, from.cols)} : Run{0, 0, 0};
}

// Dequantizes a matrix in which each run's codes fill aligned words, and share a scale.
template <Quantization KIND>
__device__ inline void dequantize_words(Tensor out, const QuantizedMatrix& from) {
  constexpr int PER_WORD = codes_per_word(KIND);
  Run runs[RUNS];
  u64 codes[RUNS];
  StoredScale<KIND> scales[RUNS];
  EACH(r, RUNS) {
    runs[r] = run_of_thread(from, r);
    // Groups are padded, so all eight codes are there.
    const unsigned char* address = from.code_address<KIND>(runs[r].row, runs[r].col);
    codes[r] = PER_WORD == 4 ? *reinterpret_cast<const u64*>(address) : *reinterpret_cast<const u32*>(address);
    scales[r] = from.load_scale<KIND>(runs[r].row, runs[r].col);
  }
  const float* levels = share_levels<KIND>();
  EACH(r, RUNS) {
    float scale = scales[r].decode();
    Vec8 x;
    EACH(i, 8) x[i] = level_in<KIND>(u32(codes[r] >> (i / PER_WORD * 32)), i % PER_WORD, levels) * scale;
    if (from.rounding != ROUND_TO_F32) EACH(i, 8) x[i] = from.rounded(x[i]);
    out.store(u64(runs[r].row) * from.cols + runs[r].col, runs[r].count, x);
  }
}

template <Quantization KIND>
__device__ inline void dequantize_as(Tensor out, const QuantizedMatrix& from, bool has_words) {
  if (has_words) return dequantize_words<KIND>(out, from);
  for (int r = 0; r < RUNS; r++) {
    Run run = run_of_thread(from, r);
    for (u32 col = run.col; col < run.col + run.count; col++) {
      out.set(u64(run.row) * from.cols + col, from.value<KIND>(run.row, col));
    }
  }
}

// `out` is contiguous. `has_words` says whether the matrix suits `dequantize_words`.
extern "C" __global__ void dequantize(Tensor out, QuantizedMatrix from, u32 has_words) {
  WITH_KIND(from.kind, dequantize_as<KIND>(out, from, has_words));
}
