#include "driver/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/locks.h"
#include "driver/api.h"

enum { OLDEST_DRIVER = 12000 };

wm_driver_api wm_cuda;
static pthread_once_t opening = PTHREAD_ONCE_INIT;
static char open_failure[256];
static int version;

/* cuda.h renames functions by macro, such as cuMemAlloc to cuMemAlloc_v2; the extra macro lets that happen. */
#define QUOTE(name) #name
#define SYMBOL_NAME(name) QUOTE(name)

static void load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(open_failure, sizeof open_failure, "no CUDA driver: %s", dlerror()); // NOLINT(concurrency-mt-unsafe)
        return;
    }
#define FIND(name) *(void **)&wm_cuda.name = dlsym(library, SYMBOL_NAME(name));
    WM_DRIVER_FUNCTIONS(FIND)
    WM_LATER_FUNCTIONS(FIND)
#undef FIND
    /* Drivers before CUDA 12.8 have only the first version of this one, which takes the same arguments. */
    if (!wm_cuda.cuEventElapsedTime)
        *(void **)&wm_cuda.cuEventElapsedTime = dlsym(library, "cuEventElapsedTime");
    if (!wm_cuda.cuDriverGetVersion || wm_cuda.cuDriverGetVersion(&version) != CUDA_SUCCESS || version < OLDEST_DRIVER)
        snprintf(open_failure, sizeof open_failure, "the driver is for CUDA %d.%d: 12.0 or later is needed",
                 version / 1000, version % 1000 / 10);
}

/* A child that is forked before pthread_once has returned runs this again. */
static void open_driver(void) {
    wm_lock(WM_LOADING_LOCK);
    load_driver();
    wm_unlock(WM_LOADING_LOCK);
}

wm_status wm_driver_status(CUresult result, const char *function) {
    if (result == CUDA_SUCCESS)
        return WM_OK;
    const char *text = NULL;
    wm_cuda.cuGetErrorString(result, &text);
    return WM_FAIL(WM_DRIVER_ERROR, "%s failed: %s (%d)", function, text ? text : "unknown error", (int)result);
}

int wm_driver_version(void) {
    pthread_once(&opening, open_driver);
    return version;
}

wm_status wm_driver_count_devices(int *count) {
    pthread_once(&opening, open_driver);
    *count = 0;
    if (open_failure[0])
        return WM_FAIL(WM_NO_DEVICE, "%s", open_failure);
    if (WM_CUDA_CALL(cuInit, 0) != WM_OK || WM_CUDA_CALL(cuDeviceGetCount, count) != WM_OK)
        return WM_FAIL(WM_NO_DEVICE, "no CUDA device: %s", wm_last_error());
    *count = wm_min(*count, WM_MOST_GPUS);
    return WM_OK;
}

wm_status wm_driver_describe(int index, wm_device *device) {
    CUdevice handle;
    int major, minor, memory_khz, bus_bits;
    memset(device, 0, sizeof *device);
    WM_TRY(WM_CUDA_CALL(cuDeviceGet, &handle, index));
    WM_TRY(WM_CUDA_CALL(cuDeviceGetName, device->name, sizeof device->name - 1, handle));
    const struct {
        CUdevice_attribute attribute;
        int *value;
    } wanted[] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &device->sms},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &device->shared_bytes},
        {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, &memory_khz},
        {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, &bus_bits},
    };
    for (size_t i = 0; i < WM_COUNT(wanted); i++)
        WM_TRY(WM_CUDA_CALL(cuDeviceGetAttribute, wanted[i].value, wanted[i].attribute, handle));
    device->arch = major * 10 + minor;
    device->memory_gb_per_s = wm_max(1, (int32_t)(2.0 * memory_khz * bus_bits / 8 / 1e6));
    return WM_OK;
}

wm_status wm_driver_has_context(int index, bool *has_one) {
    CUcontext context = NULL;
    CUdevice wanted, current = -1;
    WM_TRY(WM_CUDA_CALL(cuDeviceGet, &wanted, index));
    WM_TRY(WM_CUDA_CALL(cuCtxGetCurrent, &context));
    if (context)
        WM_TRY(WM_CUDA_CALL(cuCtxGetDevice, &current));
    *has_one = current == wanted;
    return WM_OK;
}

wm_status wm_driver_enter(int index, bool *switched) {
    static _Atomic(CUcontext) primary[WM_MOST_GPUS];
    bool has_one;
    *switched = false;
    WM_TRY(wm_driver_has_context(index, &has_one));
    if (has_one)
        return WM_OK;
    CUcontext context = primary[index];
    if (!context) {
        CUdevice wanted;
        WM_TRY(WM_CUDA_CALL(cuDeviceGet, &wanted, index));
        WM_TRY(WM_CUDA_CALL(cuDevicePrimaryCtxRetain, &context, wanted));
        primary[index] = context;
    }
    WM_TRY(WM_CUDA_CALL(cuCtxPushCurrent, context));
    *switched = true;
    return WM_OK;
}

void wm_driver_leave(bool switched) {
    CUcontext context;
    if (switched)
        wm_cuda.cuCtxPopCurrent(&context);
}

static wm_status set_up_kernel(int index, CUlibrary library, wm_kernel_needs needs, CUkernel *kernel) {
    CUdevice device;
    int actual_registers;
    WM_TRY(WM_CUDA_CALL(cuDeviceGet, &device, index));
    WM_TRY(WM_CUDA_CALL(cuLibraryGetKernel, kernel, library, WM_KERNEL_SYMBOL));
    WM_TRY(WM_CUDA_CALL(cuKernelGetAttribute, &actual_registers, CU_FUNC_ATTRIBUTE_NUM_REGS, *kernel, device));
    if (actual_registers < needs.registers)
        return WM_FAIL(WM_COMPILE_FAILED, "the compiler gave a kernel %d registers where it must start with %d",
                       actual_registers, needs.registers);
    if (needs.shared_bytes)
        WM_TRY(WM_CUDA_CALL(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, needs.shared_bytes,
                            *kernel, device));
    if (!needs.gives_up_l1)
        return WM_OK;
    return WM_CUDA_CALL(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                        CU_SHAREDMEM_CARVEOUT_MAX_SHARED, *kernel, device);
}

wm_status wm_driver_load(int index, const void *cubin, wm_kernel_needs needs, wm_kernel **kernel) {
    /* Loading may allocate, which a graph capture in progress would otherwise count as an error. */
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    WM_TRY(WM_CUDA_CALL(cuThreadExchangeStreamCaptureMode, &mode));
    CUlibrary library = NULL;
    CUkernel loaded = NULL;
    wm_status status = WM_CUDA_CALL(cuLibraryLoadData, &library, cubin, NULL, NULL, 0, NULL, NULL, 0);
    if (status == WM_OK)
        status = set_up_kernel(index, library, needs, &loaded);
    if (status != WM_OK && library)
        wm_cuda.cuLibraryUnload(library);
    wm_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    *kernel = (wm_kernel *)loaded;
    return status;
}

wm_status wm_driver_launch(wm_kernel *kernel, const wm_launch *launch, void *params, void *stream) {
    CUlaunchAttribute attributes[2];
    unsigned count = 0;
    if (launch->cluster_blocks > 1)
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                                  .value.clusterDim = {(unsigned)launch->cluster_blocks, 1, 1}};
    if (launch->uses_pdl)
        attributes[count++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                                  .value.programmaticStreamSerializationAllowed = 1};
    const CUlaunchConfig config = {(unsigned)launch->blocks,
                                   1,
                                   1,
                                   (unsigned)launch->threads,
                                   1,
                                   1,
                                   (unsigned)launch->shared_bytes,
                                   stream,
                                   attributes,
                                   count};
    return WM_CUDA_CALL(cuLaunchKernelEx, &config, (CUfunction)kernel, &params, NULL);
}
