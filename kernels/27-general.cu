// general: routed, with the other forms that one token's products take in today's models.
//
// Up to eight matrices share x, and a gate may take the halves of one. A norm may have a factor, a
// router may have sigmoids, and a shared expert may have a gate of one value.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed experts router general
// qgemv-needs: sm_90
#define FUSE_GENERAL 1
#include "22-routed.cu"
