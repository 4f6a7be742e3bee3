// How the threads of a block share a row, in the kernels that take one row for each block.
#pragma once
#include "tensor.cuh"

// Each thread takes every blockDim-th run of eight columns.
#define EACH_RUN(col, cols) for (u64 col = threadIdx.x * 8; col < (cols); col += blockDim.x * 8)
