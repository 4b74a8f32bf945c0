// fast-unpack: soa-smem (repacked) with word-wide nibble masks, and the -8 taken out of the sum.
//
// One mask unpacks four nibbles. Since sum((q - 8) x) = sum(q x) - 8 sum(x), one sum of x for each
// quant block replaces a subtraction for each weight. This rung shows whether unpacking limits q4_0.
//
// qgemv-interface: 1
// qgemv-types: q4_0
// qgemv-features: planar
#include "parts/planar.cuh"

__device__ Launch plan(Gemv g, Gpu) { return warps_per_row(g, 1, g.cols + g.cols / 32); }

extern "C" __global__ void gemv(Gemv g) {
  float* x = stage_x(g);
  float* x_sums = x + g.cols;
  for (int block = threadIdx.x; block < g.cols / 32; block += blockDim.x) {
    float sum = 0;
    // Each lane starts at a different float of its quant block, to avoid bank conflicts.
    for (int j = 0; j < 32; j++) sum += x[32 * block + (j + block) % 32];
    x_sums[block] = sum;
  }
  __syncthreads();

  int row = my_row();
  if (row >= g.rows) return;
  PlanarRow planes(g, row);
  float sum = 0;
  for (int block = threadIdx.x % 32; block < planes.runs; block += 32) {
    uint4 packed = planes.quants[block];
    uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
    float dot = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      uint32_t low = words[i] & 0x0f0f0f0f, high = words[i] >> 4 & 0x0f0f0f0f;
      const float* xs = x + 32 * block + 4 * i;
#pragma unroll
      for (int j = 0; j < 4; j++)
        dot += (uint8_t)(low >> 8 * j) * xs[j] + (uint8_t)(high >> 8 * j) * xs[j + 16];
    }
    sum += planes.scale(block) * (dot - 8 * x_sums[block]);
  }
  store_row(g, row, sum);
}
