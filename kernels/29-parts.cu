// parts: general, with blocks of its own for each token of a batch and each matrix of a stack.
//
// That suits a batch whose tokens share few weights, as with experts, and a *stack* such as MLA's, which
// has a matrix for each head. This rung also takes routers with a bias, with groups, or with over 256
// experts. It is a separate kernel because all this code would slow the launches that do not need it.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed experts router general batch
// qgemv-needs: sm_90
#define FUSE_PARTS 1
#include "27-general.cu"
