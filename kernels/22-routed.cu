// routed: experts, choosing them from the router's logits in the launch.
//
// That takes the top-k kernel out (fusion/choice.cuh). It also lets the down projection know its
// experts a whole launch ahead, so that it fetches weights early, as a dense one does.
//
// qgemv-interface: 2
// qgemv-types: all
// qgemv-features: int8 groups addends scales gate norm mixed experts router
// qgemv-needs: sm_90
#define FUSE_ROUTER 1
#include "21-experts.cu"
