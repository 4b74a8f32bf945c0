// routed: experts, choosing them from the router's logits in the launch.
//
// This removes the top-k kernel (fusion/choice.cuh). The down projection also knows its experts a
// whole launch ahead, so it can fetch weights early, as a dense product does.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed experts router
// qgemv-needs: sm_90
#define FUSE_ROUTER 1
#include "21-experts.cu"
