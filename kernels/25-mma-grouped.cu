// mma-grouped: mma with q, k and v in one launch, and gate and up in another.
//
// A batch's hand-off is longer than a token's, since x is quantized in a launch between. Products
// that share x need only one.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 groups batch
// qgemv-needs: sm_90
#define GROUPS
#include "24-mma.cu"
