// gated: residual, with gate, up and their activation in one block.
//
// grouped gives gate and up blocks of their own, so a third kernel must combine them. Here a block
// takes the same rows of both (fusion/segments.cuh), and stores only the product.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate
// qgemv-needs: sm_90
#define FUSE_GATE 1
#include "17-residual.cu"
