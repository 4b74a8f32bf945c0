// normed: gated, with the RMS norm before the products.
//
// Every block loads all of x anyway, so it can sum the squares too (fusion/norm.cuh).
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm
// qgemv-needs: sm_90
#define FUSE_NORM 1
#include "18-gated.cu"
