// attend-split: attend, with the cells of a long cache divided among blocks.
//
// One token has fewer heads than a GPU has SMs. So each thread block takes a *split*, a share of the
// cells, and leaves its partial softmax in scratch memory. A second launch, `finish`, joins the parts.
//
// qgemv-interface: 3
// qgemv-step: attention
// qgemv-types: f16 bf16 q8_0 q4_0 f8_e4m3
// qgemv-features: half batch
// qgemv-needs: sm_90
#define SPLIT 1
#include "attention/01-attend.cu"
