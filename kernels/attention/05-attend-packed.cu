// attend-packed: attend-early for a long cache in q4_0 or q8_0, where instructions bind and memory does not.
//
// A tile has twice the cells, each warp copies its own part of them, and the quants are read as whole
// matrices (attention/packed.cuh). It refuses a short cache, which has too few such tiles, and in q8_0
// one so long that memory binds it after all.
//
// qgemv-interface: 3
// qgemv-step: attention
// qgemv-types: q8_0 q4_0
// qgemv-features: half batch
// qgemv-needs: sm_90
#define PACKED
#include "attention/04-attend-early.cu"
