// general: routed, with the other forms that one token's products take in today's models.
//
// Up to eight matrices share x, and gate and up may be halves of one matrix. A norm may have a
// factor, a router may use sigmoids, and a shared expert may be gated by one value for each token.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed experts router general
// qgemv-needs: sm_90
#define FUSE_GENERAL 1
#include "22-routed.cu"
