// The batched epilogue, from the sums that the warps have left to y: the norm's factor, scales,
// biases, the gate and the residual.
#pragma once
#include "batch/handover.cuh"

// Prefetches the first band's biases, so that storing it does not wait for memory. Run by a warp.
__device__ inline void prefetch_biases(const Fused& f, const Band& band) {
  const float* bias = FUSE_VECTORS ? f.matrices[band.matrix].bias : nullptr;
  int row = threadIdx.x % 32 * 8;
  if (bias && row < band.rows) prefetch_line(bias + band.stored_row(f) + row);
}

// Run by all WARPS warps. A thread has the same column in every tile, and the same rows in the band
// of `gate` as in the band of `up`. So it reads back only its own results of `gate`, which it keeps
// in shared memory after the sums.
__device__ inline void store_band(const Fused& f, const Layout& l, const Matrices& matrices,
                                  const Handover& handover, const Band& band, float* sums) {
  unsigned thread = opaque(threadIdx.x), lane = thread / 4 & ((8 << l.pair_bits) - 1);
  int tile = thread / 32 >> l.pair_bits, tiles = WARPS >> l.pair_bits;
  int column = (lane & ((1 << l.pair_bits) - 1)) * 2 + thread % 2;
  int row = TILE_ROWS * tile + (lane >> l.pair_bits) + thread / 2 % 2 * 8;
  int end = column < matrices.columns(band.matrix) ? band.rows : 0;
  int place = matrices.place(band, column);
  int from = (tile * l.tile_sums() + lane * l.lane_sums()) * 4 + thread % 4;
  const Matrix& matrix = matrix_of(f, band.matrix);

  // These loads overlap the barrier below. Later rows' loads overlap the store of the row before.
  auto load = [&](const float* all, int at) {
    return FUSE_VECTORS ? load_fresh_if(all && row < end, all + at) : 0.f;
  };
  float bias = load(matrix.bias, band.stored_row(f) + row),
        residual = load(f.residual, place + row);
  float scale = load(f.scales[STACKED ? 0 : band.matrix], 0), sigmoid = load(f.sigmoid, column);
  sync_warps(15, WARPS);
  if (!FUSE_VECTORS || !f.scales[band.matrix]) scale = 1;
  if (is_normed(f)) scale *= norms().factors[column];
  sigmoid = FUSE_VECTORS && f.sigmoid ? fast_sigmoid(sigmoid) : 1;
#pragma unroll 1
  for (; row < end; from += 4 * tiles * l.tile_sums()) {
    float parts[WARPS], sum = 0, own_bias = bias, own_residual = residual;
    int own_row = row;
    row += TILE_ROWS * tiles;
    bias = load(matrix.bias, band.stored_row(f) + row), residual = load(f.residual, place + row);
#pragma unroll
    for (int i = 0; i < WARPS; i++) parts[i] = ((const volatile float*)sums)[from + 4 * i];
#pragma unroll
    for (int i = 0; i < WARPS; i++) sum += i < l.wide ? parts[i] : 0.f;
    if (FUSE_VECTORS) sum = fmaf(sum, scale, own_bias);
    if (is_gated(f)) {
      float& gate = sums[(l.sum_bytes >> 2) - 1 - (own_row << l.pair_bits + 1) - column];
      if (band.matrix) {
        gate = sum;
        continue;
      }
      sum = apply_gate(f.gate, gate, sum);
    }
    if (FUSE_VECTORS) sum = fmaf(sum, sigmoid, own_residual);
    if (hands_over(f)) handover.kept(column)[band.row + own_row] = sum;
    matrix.y[place + own_row] = sum;
  }
}
