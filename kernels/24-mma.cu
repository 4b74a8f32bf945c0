// mma: relay for a batch, on the tensor cores.
//
// One instruction multiplies 32 quants of 16 rows by 8 columns of x, so a batch of 8 takes no more
// arithmetic than one of 2. The weights pass through relay's ring, as ggml lays them out. An expert
// is read once, however many tokens have chosen it.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 experts batch
// qgemv-needs: sm_90
#include "batch/inputs.cuh"
#include "batch/walk.cuh"

__device__ Launch plan(Gemv g, Gpu gpu) {
  if (g.batch == 1) return refuse("only for a batch");
  if (g.cols % 32) return refuse("K is no multiple of 32");
  if (g.choices > MOST_CHOICES || (g.choices && g.batch * g.used > MOST_ROUTED_SLOTS))
    return refuse("too many experts");
  // Even with fewer rows, so that each SM has room for just one block of the next launch.
  int blocks = gpu.sms, other = Ring::BARRIER_BYTES + Matrices::bytes(g);
  return Ring::fit(gpu, [&](const Gpu& gpu) {
    const Layout l = Layout::plan(g, gpu, blocks, other);
    Launch launch{blocks, 32 * (WARPS + 1),
                  other + l.slots * l.slot_bytes + l.sum_bytes + l.x_bytes};
    launch.carveout = 100, launch.overlap = 2;
    Inputs::plan(launch, l, gpu);
    *(Layout*)launch.settings = l;
    return launch;
  });
}

#if BLOCK_LEN > 1
extern "C" __global__ void __launch_bounds__(32 * PREPARE_WARPS)
    prepare(const __grid_constant__ Gemv g) {
  release_next_launch();
  Inputs::prepare(g, *(const Layout*)g.settings);
}
#endif

// Requests all of the block's stages, and counts them. A team with nothing to multiply gets an empty
// one. Run by one thread, whose every cycle for a stage counts.
__device__ inline int request_stages(const Gemv& g, const Layout& l, const Matrices& matrices,
                                     Band band, Ring& ring) {
  int stage = 0, window = l.windows.early;
  bool started = false, is_whole = l.pitch == l.row_bytes;
  for (; band.rows; band = band.next(g, l)) {
    const uint8_t* w = matrices.weights(band, l);
    for (int offset = 0; offset < l.row_bytes; offset += l.wide * TILE_BYTES) {
      const uint8_t* from = w + offset;
      int bytes = min(l.wide * TILE_BYTES, l.row_bytes - offset), turn = 0;
#pragma unroll 1
      for (int left = band.rows; left > 0 || turn; left -= l.stage_rows(), stage++) {
        if (!started && (started = ring.started())) window = l.windows.late;
        if (stage >= window && window < l.slots) ring.wait_landed(stage - window);
        int rows = max(0, min(l.stage_rows(), left));
        ring.request(from, is_whole ? rows * bytes : bytes, is_whole ? rows > 0 : rows, l.row_bytes,
                     l.pitch, stage);
        from += l.stage_rows() * l.row_bytes;
        if (++turn == l.step_stages()) turn = 0;
      }
    }
  }
  return stage;
}

// Run by the last warp.
__device__ inline void feed(const Gemv& g, const Layout& l, const Matrices& matrices, Ring& ring) {
  const Band band(g, l, matrices.count);
  struct {
    int stages;
    __device__ bool has(int stage, const Tiling&) const { return stage < stages; }
  } least{ceil_div(band.left, TILE_ROWS * l.deep) * l.step_stages() * ceil_div(l.units, l.wide)};
  const Baton baton(ring, least, g.scratch);
  __syncwarp();
  int stages = is_elected() ? request_stages(g, l, matrices, band, ring) : 0;
  baton.pass(__reduce_max_sync(~0u, stages));
}

// Adds up what the warps of each tile have left in `sums`. A thread has the same column in every tile.
__device__ inline void store_band(const Gemv& g, const Layout& l, const Matrices& matrices,
                                  const Band& band, const float* sums) {
  unsigned thread = opaque(threadIdx.x), lane = thread / 4 & ((8 << l.pair_bits) - 1);
  int tile = thread / 32 >> l.pair_bits, tiles = WARPS >> l.pair_bits;
  int column = (lane & ((1 << l.pair_bits) - 1)) * 2 + thread % 2;
  int row = TILE_ROWS * tile + (lane >> l.pair_bits) + thread / 2 % 2 * 8;
  int end = column < matrices.columns(band.matrix) ? band.rows : 0;
  float* y = matrices.y(band, column);
  int from = (tile * l.tile_sums() + lane * l.lane_sums()) * 4 + thread % 4;
  sync_warps(15, WARPS);
#pragma unroll 1
  for (; row < end; row += TILE_ROWS * tiles, from += 4 * tiles * l.tile_sums()) {
    float parts[WARPS], sum = 0;
#pragma unroll
    for (int i = 0; i < WARPS; i++) parts[i] = ((const volatile float*)sums)[from + 4 * i];
#pragma unroll
    for (int i = 0; i < WARPS; i++) sum += i < l.wide ? parts[i] : 0.f;
    y[row] = sum;
  }
}

// Run by all other warps.
template <int PAIRS>
__device__ inline void drain(const Gemv& g, const Layout& l, const Matrices& matrices,
                             const Ring& ring) {
  int warp = warp_index(), team = warp / l.wide, member = warp - team * l.wide;
  Walk walk(l, ring, team, member);
  Inputs inputs(g, l, ring.end() + l.sum_bytes, member, Tile<PAIRS>::column());
  Band band(g, l, matrices.count);
  inputs.aim(matrices, band);
  // After Hopper, x as floats leaves no registers for this.
  if (QUANTIZED || ARCH < 1000) settle(team, member, band.matrix, band.row, band.rows);

  wait_for_previous_launch();
  ring.mark_started();
  if (QUANTIZED && l.local) inputs.quantize_here();
  else if (team < l.deep) inputs.request<PAIRS>(0);

  while (band.rows) {
    walk.aim(matrices.weights(band, l), member);
#pragma unroll 1
    for (int chunk = 0; chunk < l.units && team < l.deep;) {
      const Tile<PAIRS> tile = inputs.take<PAIRS>(chunk);
      int cols = g.cols - (chunk + member) * TILE_COLS;
      bool resumes = chunk > 0;
      chunk += l.wide;
      if (!l.local) {
        if (chunk >= l.units) inputs.aim(matrices, band.next(g, l));
        inputs.request<PAIRS>(chunk < l.units ? chunk : 0);
      }

      if (cols <= 0) walk.descend<Width::NONE>(tile, band.rows, cols, resumes);
      else if (is_whole(cols, l.row_bytes))
        walk.descend<Width::WHOLE>(tile, band.rows, cols, resumes);
      else walk.descend<Width::PART>(tile, band.rows, cols, resumes);
    }
    store_band(g, l, matrices, band, (const float*)ring.end());
    band = band.next(g, l);
    if (band.rows) sync_warps(15, WARPS);
  }
}

RING_KERNEL gemv(const __grid_constant__ Gemv g) {
  release_next_launch();
  Layout l = *(const Layout*)g.settings;
  copy_codebook();
  Ring ring(l.tiling());
  const Matrices matrices(g, ring.end() + l.sum_bytes + l.x_bytes);
  if (!Ring::drains()) feed(g, l, matrices, ring);
  else if (QUANTIZED && l.pair_bits == 0) l.pair_bits = 0, drain<1>(g, l, matrices, ring);
  else if (QUANTIZED && l.pair_bits == 1) l.pair_bits = 1, drain<2>(g, l, matrices, ring);
  else drain<4>(g, l, matrices, ring);
}
