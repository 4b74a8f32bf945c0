// attend-mma: attend-split, with the cache read once for the query heads that share it.
//
// A thread block takes up to eight query heads, as the columns of the tensor cores' products. Tiles of
// the cache are copied to shared memory ahead of time, and unpacked from there (attention/tiles.cuh).
//
// qgemv-interface: 3
// qgemv-step: attention
// qgemv-types: f16 bf16 q8_0 q4_0 f8_e4m3
// qgemv-features: half batch
// qgemv-needs: sm_90
#define TILES
#include "attention/02-attend-split.cu"
