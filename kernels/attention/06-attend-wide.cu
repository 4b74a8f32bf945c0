// attend-wide: attend-early with 32 rows of q in a block, for a draft or a large group on a long cache.
//
// With eight rows, several thread blocks would each fetch and unpack the same cells. But 32 rows take
// all of an SM's registers, so no other launch can overlap this one, and the rung refuses a short cache.
//
// qgemv-interface: 3
// qgemv-step: attention
// qgemv-types: f16 bf16 q8_0 q4_0 f8_e4m3
// qgemv-features: half batch
// qgemv-needs: sm_90
#define ATTENTION_KERNEL extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
#define RING_KB 140
#define ROW_TILES 4
#include "attention/04-attend-early.cu"
