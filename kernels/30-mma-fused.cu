// mma-fused: mma-grouped with the norm, the gate and the residual, as `general` has them.
//
// The launch that quantizes x also does the norm, and the epilogue does the rest as y is stored. So
// a dense layer is fused into the same steps for eight tokens as for one. Where y is the next
// launch's x, the epilogue quantizes it as well (batch/handover.cuh).
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm general batch
// qgemv-needs: sm_90

// f32 would spill with the registers of sixteen warps.
#if !defined WARPS && defined TYPE_F32
#define WARPS 12
#endif
#define FUSE_VECTORS 1
#include "25-mma-grouped.cu"
