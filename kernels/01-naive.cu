// naive: a thread per row, on ggml's blocks, with f32 x in global memory.
//
// Each numbered file is a *rung*: a kernel for y = W x that adds one idea on the way to the *roof*, the
// rate at which memory can be read. On this first rung the lanes of a warp read different rows, so every
// load touches 32 sectors for 32 bytes, and a layer has too few rows to fill the device with threads.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: experts
#include "parts/format.cuh"

__device__ Launch plan(Gemv g, Gpu) { return {ceil_div(g.rows, 128), 128}; }

extern "C" __global__ void gemv(const Gemv all) {
  const Gemv g = all.of_expert();
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= g.rows) return;
  const uint8_t* blocks = g.w + row * g.row_bytes();
  float sum = 0;
  // Sum at least 32 weights at a time: one chain of additions along a float row would round too much.
  constexpr int STEP = BLOCK_LEN < 32 ? 32 : 1;
  for (int first = 0, count = g.cols / BLOCK_LEN; first < count; first += STEP) {
    float part = 0;
    for (int b = first; b < min(first + STEP, count); b++)
      part += block_dot(blocks + b * BLOCK_BYTES, g.x + b * BLOCK_LEN);
    sum += part;
  }
  g.y[row] = sum;
}
