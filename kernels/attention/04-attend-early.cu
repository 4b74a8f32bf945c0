// attend-early: attend-mma, started while the previous launch still runs.
//
// Before it waits for that launch, a thread block works out rope's angles, reads the mask and fills
// its rings. The step's own keys and values are not in the cache at that time, so a tile that
// contains such a cell reads it from the block's own copy.
//
// qgemv-interface: 3
// qgemv-step: attention
// qgemv-types: f16 bf16 q8_0 q4_0 f8_e4m3
// qgemv-features: half batch
// qgemv-needs: sm_90
#define OVERLAP 1
#include "attention/03-attend-mma.cu"
