// nvcc compiles a file once for each architecture of the build, and once for the host.
#pragma once

// __CUDA_ARCH_LIST__ is in rising order, so the comma operator yields the newest architecture.
#define QGEMV_NEWEST_ARCH (__CUDA_ARCH_LIST__)

// The host must see the kernels that the newest architecture has.
#ifdef __CUDA_ARCH__
#define QGEMV_THIS_ARCH __CUDA_ARCH__
#else
#define QGEMV_THIS_ARCH QGEMV_NEWEST_ARCH
#define ARCH QGEMV_HOST_ARCH
#if QGEMV_NEWEST_ARCH >= 900
#define QGEMV_HOST_ARCH 900
#elif QGEMV_NEWEST_ARCH >= 800
#define QGEMV_HOST_ARCH 800
#else
#define QGEMV_HOST_ARCH 600
#endif
#endif
