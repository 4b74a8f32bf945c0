// gated: residual, with gate, up and their activation in one block.
//
// `grouped` gives gate and up separate thread blocks, so another kernel must combine them. Here a
// block takes the same rows of both (fusion/segments.cuh), and stores only activation(gate) * up.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate
// qgemv-needs: sm_90
#define FUSE_GATE 1
#include "17-residual.cu"
