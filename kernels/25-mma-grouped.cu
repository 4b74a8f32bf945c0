// mma-grouped: mma with q, k and v in one launch, and gate and up in another.
//
// A batch's hand-off is longer than a single token's, since an extra launch quantizes x. Products
// that share x need only one such hand-off.
//
// Eight warps cannot unpack a batch as fast as memory delivers it, so a thread block has sixteen
// warps and takes a whole SM.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups batch
// qgemv-needs: sm_90
#define GROUPS

#ifndef RESIDENT
#define RESIDENT 1
#endif

// On sm_120, q2_K would spill with the registers that sixteen warps leave each thread.
#if !defined WARPS && ARCH >= 1200 && defined TYPE_Q2_K && RESIDENT == 1
#define WARPS 12
#elif !defined WARPS
#define WARPS (16 / RESIDENT)
#endif
#include "24-mma.cu"
