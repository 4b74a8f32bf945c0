// parts: general, with blocks of its own for each token of a batch and each matrix of a stack.
//
// That suits a batch that shares few weights, as one on experts does, and MLA's matrix for each head.
// It also takes routers with a bias, with groups, or with over 256 experts. All this code would slow
// the launches that have no use for it, so it is a rung of its own.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed experts router general batch
// qgemv-needs: sm_90
#define FUSE_PARTS 1
#include "27-general.cu"
