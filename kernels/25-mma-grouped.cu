// mma-grouped: mma with q, k and v in one launch, and gate and up in another.
//
// A batch's hand-off is longer than a token's, since x is quantized in a launch between. Products
// that share x need only one.
//
// Eight warps cannot unpack a batch as fast as memory brings it, so a block takes a whole SM, with twice as many.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups batch
// qgemv-needs: sm_90
#define GROUPS

#ifndef RESIDENT
#define RESIDENT 1
#endif

// On sm_120 q2_K would spill with the registers of so many.
#if !defined WARPS && ARCH >= 1200 && defined TYPE_Q2_K && RESIDENT == 1
#define WARPS 12
#elif !defined WARPS
#define WARPS (16 / RESIDENT)
#endif
#include "24-mma.cu"
