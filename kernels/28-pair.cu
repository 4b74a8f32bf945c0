// pair: general for two tokens on a dense matrix, both of which a lane holds as it does in narrow.
//
// Each weight is unpacked once, and the launches overlap as they do for one token. So a speculative
// draft of two tokens costs little more than one token.
//
// qgemv-interface: 2
// qgemv-types: q4_0 q4_1 q5_0 q5_1 q8_0 q2_K q3_K q4_K q5_K q6_K iq4_nl iq4_xs mxfp4 nvfp4
// qgemv-types: iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s q1_0 q2_0
// qgemv-features: int8 groups addends scales gate norm general batch
// qgemv-needs: sm_90

// More warps, or more rows at a time, would leave too few registers for a second token's x.
#if !defined WARPS && ARCH == 900
#define WARPS 8
#endif
#ifndef ROWS
#define ROWS 2
#endif
#define FUSE_GENERAL 1
#define FUSE_PAIR 1
#include "19-normed.cu"
