// The warp that fills a fused launch's ring, with relay's pace and baton.
//
// A single thread needs nearly as long to make a request as memory needs to serve it, so it could
// never catch up after a hand-off. Here each lane prepares one of the next 32 stages, and all lanes
// whose stages are due request them together.
#pragma once
#include "fusion/choice.cuh"
#include "fusion/segments.cuh"

// Run by the block's last warp.
template <bool PLAIN>
__device__ inline void feed(const Fused& f, const Ring& ring, const Segments& share) {
  constexpr int TOGETHER = 8;
  const Tiling& t = ring.t;
  int lane = threadIdx.x % 32, window = t.windows.early;
  Choice<PLAIN> choice(f, share);
  const Baton baton(ring, share, f.scratch);
  bool chooses_late = has_experts(f) && !f.experts.early;
  Source source = share.source(f, lane, t);

  // Where the warp would only wait, a dry run on stale logits first warms the instruction caches.
#pragma unroll 1
  for (int is_real = !PLAIN || !chooses_late || !is_routed(f); is_real < 2; is_real++) {
    if (chooses_late && is_real) baton.take(), __syncwarp(), wait_for_previous_launch();
    if (has_experts(f)) choice.begin();
    int stages = is_real ? share.stages : 1;
#pragma unroll 1
    for (int first = 0; first < stages; first += 32) {
      int stage = first + lane, slot = small_remainder(stage, t.slots),
          count = min(32, stages - first);
      if (first) source = share.source(f, stage, t);
#pragma unroll 1
      for (int next = 0; next < count;) {
        // Find two more experts at a time, or all of them if the logits could be read early.
#pragma unroll 1
        for (int i = 0; i < 2 && has_experts(f) && choice.known < used(f); i += chooses_late)
          choice.find_next();
        int64_t skipped_rows = has_experts(f) ? choice.expert(source.place) * stored_rows(f) : 0;
        if (!chooses_late && !(first + next)) baton.take();
        __syncwarp();
        if (ring.started()) window = t.windows.late;
        ring.wait_landed(first + next - window);
        ring.wait_freed(first + next - t.slots);

        bool is_due = lane >= next && lane < min(count, next + TOGETHER) &&
                      (!has_experts(f) || source.place < choice.known);
        if (is_due) is_due = ring.has_landed(stage - window) & ring.is_freed(stage - t.slots);
        // Stages are requested in order, so none goes ahead of the first stage that is not due.
        next += __ffs(~(__ballot_sync(~0u, is_due) >> next)) - 1;
        if (!is_due || lane >= next || !is_real) continue;
        ring.copy(source.span.from + skipped_rows * t.row_bytes, source.span.bytes, stage, slot);
        // Prefetch the bias, so that the epilogue does not wait for memory.
        if (source.bias) prefetch_line(source.bias + skipped_rows);
      }
    }
    __syncwarp();
  }
  if (Segments::is_weighed(f)) choice.weigh(), arrive_with_warps(SUMS_BARRIER, WARPS + 1);
  baton.pass(share.stages);
  // Prefetch the scales for the epilogue. Even lanes take those of the block's matrix, odd lanes
  // the gate's.
  const float* scales = FUSE_SCALES ? f.scales[share.matrix + (lane & is_gated(f))] : nullptr;
  int first_scale = lane / 2 * 32;
  if (scales && first_scale < max(f.experts.stored, 1)) prefetch_line(scales + first_scale);
}
