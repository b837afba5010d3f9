#include "driver/stopwatch.h"

#include <time.h>

#include "driver/api.h"

enum { MAX_ROUNDS = 15, REST_NS = 3000000 /* between replays, so that none is slowed by the heat of the last */ };

wm_status wm_driver_allocate(size_t bytes, void **memory) {
    CUdeviceptr address = 0;
    const wm_status status = WM_CUDA_CALL(cuMemAlloc, &address, bytes ? bytes : 1);
    *memory = (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
    return status;
}

void wm_driver_free(void *memory) {
    if (memory)
        wm_cuda.cuMemFree((uintptr_t)memory);
}

wm_status wm_driver_copy(void *to, const void *from, size_t bytes) {
    if (!bytes)
        return WM_OK;
    WM_TRY(wm_driver_status(wm_cuda.cuCtxSynchronize(), "cuCtxSynchronize"));
    WM_TRY(WM_CUDA_CALL(cuMemcpy, (uintptr_t)to, (uintptr_t)from, bytes));
    return wm_driver_status(wm_cuda.cuCtxSynchronize(), "cuCtxSynchronize");
}

typedef struct {
    CUstream stream;
    CUgraph graph;
    CUgraphExec replay;
    CUevent start, end;
} stopwatch;

static wm_status capture(stopwatch *s, wm_timed_call *call, void *context, int calls) {
    WM_TRY(WM_CUDA_CALL(cuStreamCreate, &s->stream, CU_STREAM_NON_BLOCKING));
    WM_TRY(WM_CUDA_CALL(cuEventCreate, &s->start, CU_EVENT_DEFAULT));
    WM_TRY(WM_CUDA_CALL(cuEventCreate, &s->end, CU_EVENT_DEFAULT));
    WM_TRY(WM_CUDA_CALL(cuStreamBeginCapture, s->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    wm_status status = WM_OK;
    for (int i = 0; i < calls && status == WM_OK; i++)
        status = call(context, i, s->stream);
    const CUresult ended = wm_cuda.cuStreamEndCapture(s->stream, &s->graph);
    WM_TRY(status);
    WM_TRY(wm_driver_status(ended, "cuStreamEndCapture"));
    return WM_CUDA_CALL(cuGraphInstantiateWithFlags, &s->replay, s->graph, 0);
}

/* An untimed replay goes first, so that the GPU is busy while the host queues the timed one. */
static wm_status replay(const stopwatch *s, float *milliseconds) {
    nanosleep(&(struct timespec){.tv_nsec = REST_NS}, NULL);
    WM_TRY(WM_CUDA_CALL(cuGraphLaunch, s->replay, s->stream));
    WM_TRY(WM_CUDA_CALL(cuEventRecord, s->start, s->stream));
    WM_TRY(WM_CUDA_CALL(cuGraphLaunch, s->replay, s->stream));
    WM_TRY(WM_CUDA_CALL(cuEventRecord, s->end, s->stream));
    WM_TRY(wm_driver_status(wm_cuda.cuCtxSynchronize(), "cuCtxSynchronize"));
    return WM_CUDA_CALL(cuEventElapsedTime, milliseconds, s->start, s->end);
}

wm_status wm_driver_time(wm_timed_call *call, void *context, int calls, int rounds, double *microseconds) {
    stopwatch s = {0};
    float sorted[MAX_ROUNDS] = {0};
    rounds = rounds < MAX_ROUNDS ? rounds : MAX_ROUNDS;
    wm_status status = capture(&s, call, context, calls);
    for (int round = 0; round < rounds && status == WM_OK; round++) {
        float milliseconds = 0;
        status = replay(&s, &milliseconds);
        int at = round;
        for (; at > 0 && sorted[at - 1] > milliseconds; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = milliseconds;
    }
    *microseconds = 1e3 * sorted[rounds / 2] / calls;
    if (s.replay)
        wm_cuda.cuGraphExecDestroy(s.replay);
    if (s.graph)
        wm_cuda.cuGraphDestroy(s.graph);
    if (s.start)
        wm_cuda.cuEventDestroy(s.start);
    if (s.end)
        wm_cuda.cuEventDestroy(s.end);
    if (s.stream)
        wm_cuda.cuStreamDestroy(s.stream);
    return status;
}
