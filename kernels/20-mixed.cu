// mixed: normed, with q, k and v in one launch even where their types differ.
//
// Q4_K_M and its like give v more bits than q and k. All quantized formats read the same int8 x, so
// only the dot product differs, and each thread block branches to the one for its matrix's type.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed
// qgemv-needs: sm_90
#include "formats/quantized.cuh"
#include "19-normed.cu"
