// The warp that fills a fused launch's ring, with relay's pace and baton.
//
// One thread needs nearly as long to make a request as memory needs to serve it, so it could never
// make up for a hand-off. Here each lane works out one of the next 32 stages, and all lanes whose
// turn has come request theirs together.
#pragma once
#include "fusion/choice.cuh"
#include "fusion/segments.cuh"

// Run by the block's last warp.
template <bool PLAIN>
__device__ inline void feed(const Fused& f, const Ring& ring, const Segments& share) {
  constexpr int TOGETHER = 8;
  const Tiling& t = ring.t;
  int lane = threadIdx.x % 32, window = t.windows.early;
  Source source = share.source(f, lane, t);

  Choice<PLAIN> choice(f, share);
  bool chooses_early = has_experts(f) && f.experts.early;
  if (chooses_early) choice.begin();
  while (chooses_early && choice.known < used(f)) choice.find_next();
  const Baton baton(ring, share, f.scratch);
  __syncwarp();
  if (has_experts(f) && !chooses_early) wait_for_previous_launch(), choice.begin();

#pragma unroll 1
  for (int first = 0; first < share.stages; first += 32) {
    int stage = first + lane, slot = small_remainder(stage, t.slots),
        count = min(32, share.stages - first);
    if (first) source = share.source(f, stage, t);
#pragma unroll 1
    for (int next = 0; next < count;) {
#pragma unroll 1
      for (int i = 0; i < 2 && has_experts(f) && choice.known < used(f); i++) choice.find_next();
      int64_t skipped_rows = has_experts(f) ? choice.expert(source.place) * stored_rows(f) : 0;
      if (ring.started()) window = t.windows.late;
      ring.wait_landed(first + next - window);
      ring.wait_freed(first + next - t.slots);

      bool is_due = lane >= next && lane < min(count, next + TOGETHER) &&
                    (!has_experts(f) || source.place < choice.known);
      if (is_due) is_due = ring.has_landed(stage - window) & ring.is_freed(stage - t.slots);
      // Stages are requested in order, so the first that must wait ends the run.
      next += __ffs(~(__ballot_sync(~0u, is_due) >> next)) - 1;
      if (!is_due || lane >= next) continue;
      ring.copy(source.span.from + skipped_rows * t.row_bytes, source.span.bytes, stage, slot);
      // The epilogue should not have to wait for memory.
      if (source.bias) prefetch_line(source.bias + skipped_rows);
    }
  }
  __syncwarp();
  if (is_summed(f)) choice.weigh(), arrive_with_warps(SUMS_BARRIER, WARPS + 1);
  baton.pass(share.stages);
  // Nor for the scales. Even lanes take the lines of the block's matrix, and odd ones the gate's.
  const float* scales = FUSE_SCALES ? f.scales[share.matrix + (lane & is_gated(f))] : nullptr;
  int first_scale = lane / 2 * 32;
  if (scales && first_scale < max(f.experts.stored, 1)) prefetch_line(scales + first_scale);
}
