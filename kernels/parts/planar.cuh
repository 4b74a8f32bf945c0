// q8_0 and q4_0 repacked into two planes: every block's quants, then every block's f16 scale.
#pragma once
#include "parts/rows.cuh"

// A *run* is the weights in 16 bytes of quants: half a q8_0 block, or a whole q4_0 block.
constexpr int RUN = 32 * 16 / (BLOCK_BYTES - 2);

struct PlanarRow {
  const uint4* quants;
  const uint16_t* scales;
  int runs;

  __device__ PlanarRow(const Gemv& g, uint64_t row) : runs(g.cols / RUN) {
    quants = (const uint4*)g.w + row * runs;
    scales = (const uint16_t*)((const uint4*)g.w + (uint64_t)g.rows * runs) + row * (g.cols / 32);
  }

  __device__ float scale(int run) const { return half_to_float(scales[run * RUN / 32]); }

  // This lane's partial sum, when `lanes` lanes take the runs in turn. x has `pad` floats after
  // each run.
  __device__ float dot(const float* x, int lanes = 32, int pad = 0) const {
    float sum = 0;
    for (int run = threadIdx.x % lanes; run < runs; run += lanes)
      sum += scale(run) * run_dot(quants[run], x + run * (RUN + pad));
    return sum;
  }

  __device__ static float run_dot(uint4 packed, const float* x) {
    const uint8_t* bytes = (const uint8_t*)&packed;
    float sum = 0;
#pragma unroll
    for (int j = 0; j < 16; j++) {
#ifdef TYPE_Q8_0
      sum += (int8_t)bytes[j] * x[j];
#else
      sum += ((bytes[j] & 15) - 8) * x[j] + ((bytes[j] >> 4) - 8) * x[j + 16];
#endif
    }
    return sum;
  }
};

// The `soa` kernel with WARPS warps to a row, which add up their sums in shared memory.
template <int WARPS> __device__ inline void split_row(const Gemv& g) {
  __shared__ float sums[BLOCK_WARPS];
  int row = my_row(WARPS), warp = threadIdx.x / 32;
  float sum = warp_sum(row < g.rows ? PlanarRow(g, row).dot(g.x, 32 * WARPS) : 0);
  if (threadIdx.x % 32 == 0) sums[warp] = sum;
  __syncthreads();
  if (row >= g.rows || threadIdx.x % (32 * WARPS)) return;
  for (int other = 1; other < WARPS; other++) sum += sums[warp + other];
  g.y[row] = sum;
}
