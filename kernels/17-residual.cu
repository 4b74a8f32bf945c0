// residual: grouped, with the scale, the bias and the residual applied as y is stored.
//
// In decode every small kernel between two products is one more hand-off, in which memory idles.
// From here on each rung fuses one such kernel into the product, through interface 2 (fused.cuh).
// Those rungs all include this file, and turn its parts on with the macros of fusion/options.cuh.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales
// qgemv-needs: sm_90
#include "fusion/epilogue.cuh"
#include "fusion/feeder.cuh"

// In `parts` each token of a batch rereads a dense matrix from L2. Beyond this many MB of rereads
// the tensor cores are faster, unless the weights are floats and the rows are too few to fill them.
#ifndef REREAD_MB
#define REREAD_MB 12
#endif

__device__ inline bool rereads_much(const Fused& f) {
  float rows = 0, bytes = 0;
  for (const Matrix& each : f.matrices)
    rows += each.rows, bytes += 1.f * each.rows * each.row_bytes;
  float most = BLOCK_LEN == 1 && rows <= 2048 ? 64e6f : 1e6f * REREAD_MB;
  return !has_experts(f) && !f.stack.count && (f.tokens - 1) * bytes > most;
}

__device__ Launch plan(Fused& f, Gpu gpu) {
  const Matrix& first = f.matrices[0];
  if (f.cols % 32) return refuse("K is no multiple of 32");
  if (has_scales(f) && !FUSE_SCALES && !folds_scales(f))
    return refuse("only f8_e4m3 and nvfp4 take scales");
  if (is_normed(f) && f.cols > MOST_NORM_COLS) return refuse("the norm is too wide for registers");
  if (used(f) > MOST_USED) return refuse("more than 16 experts are used");
  if (is_routed(f) && (f.experts.stored > MOST_ROUTED || f.experts.groups > MOST_GROUPS))
    return refuse("the router has too many experts");
  if (!FUSE_PARTS && (f.stack.count || (is_routed(f) && !has_plain_router(f))))
    return refuse("it has no stacks, and only plain routers");
  if ((has_experts(f) || f.stack.count || f.halves) && (int64_t)first.rows * first.row_bytes % 16)
    return refuse("experts do not begin on 16-byte boundaries");
  if (inputs(f) > 1 && f.cols % UNIT) return refuse("the experts' own inputs are not whole units");
  if (FUSE_PAIR && (f.tokens != 2 || f.experts.used || f.sigmoid))
    return refuse("only for two tokens on a dense matrix");
  if (FUSE_PAIR && (f.cols % UNIT || f.cols > 32 * WARPS * UNIT))
    return refuse("a lane cannot hold its part of both tokens' x");
  if (FUSE_PARTS && rereads_much(f)) return refuse("a batch only on experts or on small matrices");
  return Ring::fit(gpu, [&](const Gpu& gpu) { return Segments::plan(f, gpu); });
}

// Branches on the weights' type. A thread block has one type, so all its warps take the same branch.
template <class F, class... Others>
__device__ inline bool sum_stages(int type, const Team<Segments, TOKENS>& team,
                                  Ring::Stages& stages) {
  if constexpr (sizeof...(Others) > 0)
    if (type != F::ID) return sum_stages<Others...>(type, team, stages);
  return team.sum_stages<F>(stages);
}

RING_KERNEL gemv(const __grid_constant__ Fused f) {
  if (!f.release_late) release_if_even();
  const Segments share(f);
  if (threadIdx.x == 0) notes().rows = share, notes().rows.rows *= !Segments::is_spare(f);
  const Ring ring(share.tiling(f));
  if (!Ring::drains())
    return !FUSE_PARTS || has_plain_router(f) ? feed<true>(f, ring, share)
                                              : feed<false>(f, ring, share);

  struct {
    const float* x;
    int cols;
  } input{share.x(f), f.cols};
  Team<Segments, TOKENS> team(input, ring.t, share, ring.end(), TOKENS * inputs(f));
  Ring::Stages stages(ring, team.index);
  auto start = [&] {
    wait_for_previous_launch();
    if (f.release_late) release_if_even();
    ring.mark_started();
  };
  if (!is_normed(f)) start(), team.stage_x([] {});
  else if (f.cols <= USUAL_NORM_COLS) stage_normed_x<USUAL_NORM_COLS>(f, input.x, team.xs, start);
  else stage_normed_x<MOST_NORM_COLS>(f, input.x, team.xs, start);
  // The residual is loaded during the products. If they need its register, it is loaded again below.
  float residual = Epilogue(f, share).residual_of(0);
  bool drops = sum_stages<QGEMV_FORMATS>(f.matrices[share.matrix].type, team, stages);
  const Epilogue epilogue(f, notes().rows);
  if (drops) residual = epilogue.residual_of(0);
  sync_warps(SUMS_BARRIER, WARPS + Segments::is_weighed(f));
  epilogue.store(team, residual);
}
