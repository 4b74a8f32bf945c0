// attend-packed: attend-early for a long cache in q4_0 or q8_0, where instructions bind and memory does not.
//
// A tile has twice as many cells, each warp copies its own part of them, and the quants are read
// with `ldmatrix` (attention/packed.cuh). The rung refuses a short cache, which has too few such
// tiles. It also refuses a q8_0 cache so long that memory is the bottleneck after all.
//
// qgemv-interface: 3
// qgemv-step: attention
// qgemv-types: q8_0 q4_0
// qgemv-features: half batch
// qgemv-needs: sm_90
#define PACKED
#include "attention/04-attend-early.cu"
