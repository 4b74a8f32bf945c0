// mma: relay for a batch, on the tensor cores.
//
// One instruction multiplies 32 quants of 16 rows by 8 columns of x, one for each token, so a batch of 8
// takes no more arithmetic than a batch of 2. The weights pass through `relay`'s ring in ggml's layout.
// An expert is read once, however many tokens have chosen it. batch/layout.cuh divides the work.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 experts batch
// qgemv-needs: sm_90
#include "batch/store.cuh"
#include "batch/walk.cuh"

__device__ Launch plan(Fused& f, Gpu gpu) {
  const Stack& stack = f.stack;
  int rows = f.matrices[0].rows;
  if (f.tokens == 1) return refuse("only for a batch");
  if (f.cols % 32) return refuse("K is no multiple of 32");
  if (choices(f) > MOST_CHOICES || (choices(f) && products(f) > MOST_ROUTED_SLOTS))
    return refuse("too many experts");
  if (!STACKED && (f.experts.used || stack.count)) return refuse("only for dense tensors");
  if (f.norm && !is_normed(f)) return refuse("floats take no norm");
  if (stack.count && (stack.x_strides[0] != f.tokens * f.cols || stack.x_strides[1] != f.cols ||
                      stack.y_strides[0] != f.tokens * rows || stack.y_strides[1] != rows))
    return refuse("x and y must go matrix by matrix");
  for (const Matrix& each : f.matrices)
    if (each.rows && each.type != Format::ID) return refuse("the matrices differ in their type");
  // Every SM gets a thread block even if rows are few, so it has room for just one of the next launch's.
  int blocks = gpu.sms, could_hand = Handover::block_rows(f, blocks);
  int handed_rows = hands_over(f) ? could_hand : 0;
  int other = Ring::BARRIER_BYTES + Matrices::bytes(f) + Handover::bytes(f, handed_rows);
  return Ring::fit(gpu, [&](const Gpu& gpu) {
    const Layout l =
        Layout::plan(f, gpu, blocks, handed_rows, other + FUSE_VECTORS * sizeof(Norms));
    Launch launch{blocks, 32 * (WARPS + 1),
                  other + l.slots * l.slot_bytes + l.sum_bytes + l.x_bytes};
    launch.carveout = 100, launch.overlap = 2;
    launch.x_form = Handover::FORM, launch.y_form = could_hand ? Handover::FORM : 0;
    launch.cluster = handed_rows % 32 ? 2 : 1;
    Inputs::plan(launch, f, l, gpu);
    *(Layout*)f.settings = l;
    return launch;
  });
}

#if BLOCK_LEN > 1
// Enough thread blocks on an SM to cap a thread at 32 registers, if the SM can hold that many threads.
constexpr int PREPARE_BLOCKS = ARCH < 1100 ? 64 / PREPARE_WARPS : 1;

extern "C" __global__ void __launch_bounds__(32 * PREPARE_WARPS, PREPARE_BLOCKS)
    prepare(const __grid_constant__ Fused f) {
  release_next_launch();
  Inputs::prepare(f, *(const Layout*)f.settings);
}
#endif

// Requests all of the thread block's stages, and returns their number. A team with nothing to multiply
// gets an empty stage. One thread runs this, so every cycle that it spends on a stage counts.
__device__ inline int request_stages(const Fused& f, const Layout& l, const Matrices& matrices,
                                     Band band, Ring& ring) {
  int stage = 0, window = l.windows.early;
  bool started = false, is_whole = l.pitch == l.row_bytes;
  for (; band.rows; band = band.next(f, l)) {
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

// Fills the ring. Run by the thread block's last warp.
__device__ inline void feed(const Fused& f, const Layout& l, const Matrices& matrices, Ring& ring) {
  const Band band(f, l, matrices.count);
  struct {
    int stages;
    __device__ bool has(int stage, const Tiling&) const { return stage < stages; }
  } least{ceil_div(band.left, TILE_ROWS * l.deep) * l.step_stages() * ceil_div(l.units, l.wide)
          << is_gated(f)};
  prefetch_biases(f, band);
  const Baton baton(ring, least, f.scratch);
  baton.take(), __syncwarp();
  int stages = is_elected() ? request_stages(f, l, matrices, band, ring) : 0;
  baton.pass(__reduce_max_sync(~0u, stages));
}

// Multiplies the stages in the ring, and stores y. Run by all warps but the last.
template <int PAIRS>
__device__ inline void drain(const Fused& f, const Layout& l, const Matrices& matrices,
                             const Handover& handover, const Ring& ring) {
  int warp = warp_index(), team = warp / l.wide, member = warp - team * l.wide;
  Walk walk(l, ring, team, member);
  Inputs inputs(f, l, ring.end() + l.sum_bytes, member, Tile<PAIRS>::column());
  Band band(f, l, matrices.count);
  inputs.aim(matrices, band);
  // After Hopper, float weights leave no registers in which to hold these values ahead of time.
  if (QUANTIZED || ARCH < 1000) settle(team, member, band.matrix, band.row, band.rows);

  if (QUANTIZED && l.local) {
    inputs.quantize_here([&] { wait_for_previous_launch(); });
    ring.mark_started();
  } else {
    wait_for_previous_launch(), ring.mark_started();
    if (team < l.deep) inputs.request<PAIRS>(0);
  }
  if (is_normed(f)) inputs.work_out_norms();

  while (band.rows) {
    walk.aim(matrices.weights(band, l), member);
#pragma unroll 1
    for (int chunk = 0; chunk < l.units && team < l.deep;) {
      const Tile<PAIRS> tile = inputs.take<PAIRS>(chunk);
      int cols = f.cols - (chunk + member) * TILE_COLS;
      bool resumes = chunk > 0;
      chunk += l.wide;
      if (!l.local && (STACKED || chunk < l.units || !band.is_last(f))) {
        if (STACKED && chunk >= l.units) inputs.aim(matrices, band.next(f, l));
        inputs.request<PAIRS>(chunk < l.units ? chunk : 0);
      }

      if (cols <= 0) walk.descend<Width::NONE>(tile, band.rows, cols, resumes);
      else if (is_whole(cols, l.row_bytes))
        walk.descend<Width::WHOLE>(tile, band.rows, cols, resumes);
      else walk.descend<Width::PART>(tile, band.rows, cols, resumes);
    }
    store_band(f, l, matrices, handover, band, (float*)ring.end());
    band = band.next(f, l);
    if (band.rows) sync_warps(15, WARPS);
  }
}

RING_KERNEL gemv(const __grid_constant__ Fused f) {
  // With `release_late`, the next launch is released only when the thread blocks exit.
  if (!f.release_late) release_next_launch();
  Layout l = *(const Layout*)f.settings;
  copy_codebook();
  Ring ring(l.tiling());
  // A launch that hands its y over has no experts, so only one of these two uses the memory.
  uint8_t* rest = ring.end() + l.sum_bytes + l.x_bytes;
  const Matrices matrices(f, rest);
  const Handover handover(f, l, rest);
  if (!Ring::drains()) return feed(f, l, matrices, ring);
  if (QUANTIZED && l.pair_bits == 0) l.pair_bits = 0, drain<1>(f, l, matrices, handover, ring);
  else if (QUANTIZED && l.pair_bits == 1) l.pair_bits = 1, drain<2>(f, l, matrices, handover, ring);
  else drain<4>(f, l, matrices, handover, ring);
  if (hands_over(f)) handover.finish();
}
