// general: routed, for whatever else a step can say, and for a batch that shares few weights.
//
// Up to eight matrices share x, a gate may take the halves of one, and a router may have sigmoids, a
// bias or groups. Each token of a batch, and each matrix of a stack such as MLA's, has blocks of its
// own, so it needs no code of its own. Tokens that want the same weights meet them in L2.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed experts router general batch
// qgemv-needs: sm_90
#define FUSE_GENERAL 1
#include "22-routed.cu"
