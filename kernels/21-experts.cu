// experts: mixed, with every chosen expert's rows in each block.
//
// `relay` gives each expert separate thread blocks, which seldom divide the SMs evenly, and leaves the
// weighted sum to another kernel. Here every SM has a block, which can sum its rows over the experts.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed experts
// qgemv-needs: sm_90
#define FUSE_EXPERTS 1
#include "20-mixed.cu"
