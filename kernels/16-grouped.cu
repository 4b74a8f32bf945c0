// grouped: relay, with the projections that share an input in one launch.
//
// q, k and v read the same x, and so do gate and up. Each matrix takes a share of the thread
// blocks, so a layer has four hand-offs between launches in place of seven.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 experts groups
// qgemv-needs: sm_90
#define GROUPS
#include "15-relay.cu"
