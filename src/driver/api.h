/* The CUDA driver's entry points, found with dlopen on first use. Only src/driver includes this. */
#pragma once
#include <cuda.h>

#include "base/error.h"

/* Every driver for CUDA 12 has these. */
#define WM_DRIVER_FUNCTIONS(F)                                                                                         \
    F(cuInit)                                                                                                          \
    F(cuGetErrorString)                                                                                                \
    F(cuDriverGetVersion)                                                                                              \
    F(cuDeviceGet)                                                                                                     \
    F(cuDeviceGetCount)                                                                                                \
    F(cuDeviceGetName)                                                                                                 \
    F(cuDeviceGetAttribute)                                                                                            \
    F(cuDevicePrimaryCtxRetain)                                                                                        \
    F(cuCtxGetCurrent)                                                                                                 \
    F(cuCtxGetDevice)                                                                                                  \
    F(cuCtxGetId)                                                                                                      \
    F(cuCtxPushCurrent)                                                                                                \
    F(cuCtxPopCurrent)                                                                                                 \
    F(cuThreadExchangeStreamCaptureMode)                                                                               \
    F(cuLibraryLoadData)                                                                                               \
    F(cuLibraryUnload)                                                                                                 \
    F(cuLibraryGetKernel)                                                                                              \
    F(cuKernelGetFunction)                                                                                             \
    F(cuKernelSetAttribute)                                                                                            \
    F(cuKernelGetAttribute)                                                                                            \
    F(cuOccupancyMaxPotentialClusterSize)                                                                              \
    F(cuOccupancyMaxActiveClusters)                                                                                    \
    F(cuTensorMapEncodeTiled)                                                                                          \
    F(cuTensorMapEncodeIm2col)                                                                                         \
    F(cuLaunchKernelEx)                                                                                                \
    F(cuMemAlloc)                                                                                                      \
    F(cuMemFree)                                                                                                       \
    F(cuMemcpy)                                                                                                        \
    F(cuStreamCreate)                                                                                                  \
    F(cuStreamDestroy)                                                                                                 \
    F(cuCtxSynchronize)                                                                                                \
    F(cuStreamBeginCapture)                                                                                            \
    F(cuStreamEndCapture)                                                                                              \
    F(cuGraphInstantiateWithFlags)                                                                                     \
    F(cuGraphLaunch)                                                                                                   \
    F(cuGraphDestroy)                                                                                                  \
    F(cuGraphExecDestroy)                                                                                              \
    F(cuEventCreate)                                                                                                   \
    F(cuEventDestroy)                                                                                                  \
    F(cuEventRecord)                                                                                                   \
    F(cuEventElapsedTime)

/* These came with CUDA 12.3 or 12.4, and are NULL before it. */
#define WM_LATER_FUNCTIONS(F)                                                                                          \
    F(cuStreamGetCaptureInfo)                                                                                          \
    F(cuGraphNodeGetDependencies)                                                                                      \
    F(cuStreamGetGreenCtx)                                                                                             \
    F(cuCtxFromGreenCtx)                                                                                               \
    F(cuGreenCtxGetDevResource)

typedef struct {
#define WM_DECLARE_FUNCTION(name) __typeof__(name) *(name);
    WM_DRIVER_FUNCTIONS(WM_DECLARE_FUNCTION)
    WM_LATER_FUNCTIONS(WM_DECLARE_FUNCTION)
#undef WM_DECLARE_FUNCTION
} wm_driver_api;

/* Usable once wm_driver_count_devices has succeeded. */
extern wm_driver_api wm_cuda;

wm_status wm_driver_status(CUresult result, const char *function);

#define WM_CUDA_CALL(function, ...) wm_driver_status(wm_cuda.function(__VA_ARGS__), #function)
