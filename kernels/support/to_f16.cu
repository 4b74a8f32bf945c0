// to_f16: writes the matrix to `scratch` in f16, for cuBLAS.
//
// It sets y[0] if a row lies outside f16's range, where no f16 kernel could pass the check.
//
// qgemv-interface: 1
// qgemv-types: all
#include "qgemv.cuh"
#include "parts/format.cuh"

constexpr int COPY_WARPS = 4;

// Twice the relative error of rounding a weight that lies within f16's range.
constexpr float MOST_LOST = 1e-3f;

__device__ Launch plan(Gemv g, Gpu) { return {ceil_div(g.rows, COPY_WARPS), 32 * COPY_WARPS}; }

__device__ inline uint16_t nearest_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

extern "C" __global__ void gemv(Gemv g) {
  int row = blockIdx.x * COPY_WARPS + threadIdx.x / 32;
  if (row >= g.rows) return;
  const uint8_t* blocks = g.w + row * g.row_bytes();
  uint16_t* halves = (uint16_t*)g.scratch + (uint64_t)row * g.cols;
  float size = 0, lost = 0;
  for (int col = threadIdx.x % 32; col < g.cols; col += 32) {
    float value = weight(blocks + (uint64_t)(col / BLOCK_LEN) * BLOCK_BYTES, col % BLOCK_LEN);
    uint16_t bits = nearest_half(value);
    halves[col] = bits;
    size += fabsf(value), lost += fabsf(value - half_to_float(bits));
  }
  size = warp_sum(size), lost = warp_sum(lost);
  if (lost > MOST_LOST * size) g.y[0] = 1;
}
