// A stand-in for cuBLAS's GEMMs, which are column-major.
#include <cstring>
#include <set>

#include "emulator.h"

enum Status : int { OK = 0, UNINITIALIZED = 1, INVALID = 7, EXECUTION_FAILED = 13, UNSUPPORTED = 15 };
enum Type : int { R_32F = 0, R_16BF = 14 };
constexpr int COMPUTE_32F = 68, COMPUTE_32F_FAST_TF32 = 77, GEMM_DEFAULT = -1, DISALLOW_REDUCED_PRECISION_REDUCTION = 16;

struct Handle {
  void* stream = nullptr;
  bool has_workspace = false;
  int math_mode = 0;
};

static std::set<Handle*> handles;

#define REQUIRE(condition, code) \
  if (!(condition)) return refuse(code, "cuBLAS: %s: expected %s", __func__, #condition)

struct Matrix {
  char* data;
  int type, rows, cols, leading;
  long long stride;

  size_t size() const { return type == R_32F ? 4 : 2; }
  char* at(int batch, int row, int col) const { return data + (batch * stride + size_t(col) * leading + row) * size(); }
  char* end(int batches) const { return at(batches - 1, rows, cols - 1); }

  float get(int batch, int row, int col) const {
    uint32_t bits = 0;
    memcpy(&bits, at(batch, row, col), size());
    return __builtin_bit_cast(float, type == R_32F ? bits : bits << 16);
  }

  void set(int batch, int row, int col, float value) const {
    uint32_t bits = __builtin_bit_cast(uint32_t, value);
    if (type == R_16BF) bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    memcpy(at(batch, row, col), &bits, size());
  }

  // Returns one matrix of the batch as f32, with no gaps, and transposed if asked.
  std::vector<float> dense(int batch, bool transposed) const {
    std::vector<float> values(size_t(rows) * cols);
    for (int col = 0; col < cols; col++)
      for (int row = 0; row < rows; row++) values[transposed ? size_t(row) * cols + col : size_t(col) * rows + row] = get(batch, row, col);
    return values;
  }
};

// Multiplies a matrix of m by k by a column. It stands alone so that the compiler can vectorize it.
static void multiply(float* __restrict sums, const float* matrix, const float* column, size_t m, size_t k) {
  std::fill_n(sums, m, 0.0f);
  for (size_t inner = 0; inner < k; inner++)
    for (size_t row = 0; row < m; row++) sums[row] += matrix[inner * m + row] * column[inner];
}

static int check(const Matrix& matrix, int batches) {
  REQUIRE(matrix.leading >= matrix.rows && matrix.stride >= 0, INVALID);
  REQUIRE(reinterpret_cast<uintptr_t>(matrix.data) % matrix.size() == 0, INVALID);
  REQUIRE(is_device_memory(matrix.data, matrix.end(batches) - matrix.data), INVALID);
  return OK;
}

API int cublasGetProperty(int property, int* value) { return *value = property == 0 ? 13 : 0, OK; }

API int cublasCreate_v2(Handle** handle) {
  if (check_context()) return UNINITIALIZED;
  handles.insert(*handle = new Handle);
  return OK;
}

API int cublasDestroy_v2(Handle* handle) {
  REQUIRE(handles.erase(handle), UNINITIALIZED);
  delete handle;
  return OK;
}

API int cublasSetStream_v2(Handle* handle, void* stream) {
  REQUIRE(handles.count(handle) && is_stream(stream), INVALID);
  handle->stream = stream;
  handle->has_workspace = false;
  return OK;
}

API int cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t bytes) {
  REQUIRE(handles.count(handle), UNINITIALIZED);
  REQUIRE(reinterpret_cast<uintptr_t>(workspace) % 256 == 0 && is_device_memory(workspace, bytes), INVALID);
  handle->has_workspace = true;
  return OK;
}

API int cublasSetMathMode(Handle* handle, int mode) {
  REQUIRE(handles.count(handle), UNINITIALIZED);
  handle->math_mode = mode;
  return OK;
}

API int cublasGemmStridedBatchedEx(Handle* handle, int transa, int transb, int m, int n, int k, const float* alpha_at,
                                   char* a_at, int a_type, int lda, long long a_stride, char* b_at, int b_type, int ldb,
                                   long long b_stride, const float* beta_at, char* c_at, int c_type, int ldc,
                                   long long c_stride, int batches, int compute, int algorithm) {
  REQUIRE(handles.count(handle), UNINITIALIZED);
  if (check_context()) return EXECUTION_FAILED;
  if (int fault = injected_fault("cublasGemmEx")) return fault;
  // A real cuBLAS would go on, with memory of its own or with partial sums in bf16.
  REQUIRE(handle->has_workspace && handle->math_mode == DISALLOW_REDUCED_PRECISION_REDUCTION, INVALID);
  REQUIRE((transa == 0 || transa == 1) && (transb == 0 || transb == 1) && m > 0 && n > 0 && k > 0 && batches > 0, INVALID);
  bool tf32 = compute == COMPUTE_32F_FAST_TF32;
  REQUIRE((compute == COMPUTE_32F || (tf32 && a_type == R_32F)) && algorithm == GEMM_DEFAULT, UNSUPPORTED);
  REQUIRE(a_type == b_type && (a_type == R_32F || a_type == R_16BF) && (c_type == R_32F || c_type == a_type), UNSUPPORTED);

  Matrix a{a_at, a_type, transa ? k : m, transa ? m : k, lda, a_stride};
  Matrix b{b_at, b_type, transb ? n : k, transb ? k : n, ldb, b_stride};
  Matrix c{c_at, c_type, m, n, ldc, c_stride};
  for (const Matrix& matrix : {a, b, c}) {
    if (int failed = check(matrix, batches)) return failed;
  }
  for (const Matrix& factor : {a, b}) REQUIRE(factor.end(batches) <= c.data || c.end(batches) <= factor.data, INVALID);
  REQUIRE(batches == 1 || c.at(1, 0, 0) >= c.end(1), INVALID);

  trace(R"({"call": "gemm", "m": %d, "n": %d, "k": %d, "batches": %d, "input_size": %zu, "output_size": %zu, )"
        R"("reads_output": %s})",
        m, n, k, batches, a.size(), c.size(), *beta_at ? "true" : "false");
  enqueue(handle->stream, [=, alpha = *alpha_at, beta = *beta_at] {
    std::vector<float> sums(m);
    for (int batch = 0; batch < batches; batch++) {
      std::vector<float> left = a.dense(batch, transa), right = b.dense(batch, transb);
      // TF32 keeps ten bits of the mantissa. Dropping the rest is the worst that a GPU does.
      for (std::vector<float>* factor : {&left, &right})
        for (float& value : *factor) value = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, value) & (tf32 ? ~0x1fffu : ~0u));
      for (int col = 0; col < n; col++) {
        multiply(sums.data(), left.data(), &right[size_t(col) * k], m, k);
        // With a beta of zero, C is not read, and may hold anything.
        for (int row = 0; row < m; row++) c.set(batch, row, col, alpha * sums[row] + (beta ? beta * c.get(batch, row, col) : 0));
      }
    }
    return SUCCESS;
  });
  return OK;
}

API int cublasGemmEx(Handle* handle, int transa, int transb, int m, int n, int k, const float* alpha, char* a, int a_type,
                     int lda, char* b, int b_type, int ldb, const float* beta, char* c, int c_type, int ldc, int compute,
                     int algorithm) {
  return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta, c,
                                    c_type, ldc, 0, 1, compute, algorithm);
}
