#include "driver/capture.h"

#include <stdbool.h>

#include "driver/api.h"

typedef struct {
    cuuint64_t capture;
    CUgraphNode node;
} place;

static _Thread_local place last_launch;

/* False if the stream is not being captured. The node is NULL unless the next launch follows exactly one. */
static bool find_end(void *stream, place *end) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUgraphNode *nodes;
    const CUgraphEdgeData *edges;
    size_t count = 0;
    if (!wm_cuda.cuStreamGetCaptureInfo ||
        wm_cuda.cuStreamGetCaptureInfo(stream, &status, &end->capture, NULL, &nodes, &edges, &count) != CUDA_SUCCESS ||
        status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return false;
    end->node = count == 1 ? nodes[0] : NULL;
    return true;
}

/* A kernel that was itself started early knows of the matter, and so may well let the next one start. */
static bool starts_early(CUgraphNode node) {
    CUgraphNode before;
    CUgraphEdgeData edge = {.type = CU_GRAPH_DEPENDENCY_TYPE_DEFAULT};
    size_t count = 1;
    return wm_cuda.cuGraphNodeGetDependencies(node, &before, &edge, &count) == CUDA_SUCCESS && count &&
           edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
}

wm_predecessor wm_driver_predecessor(void *stream) {
    place end;
    if (!find_end(stream, &end))
        return WM_NOT_CAPTURED;
    const bool is_own = end.capture == last_launch.capture && end.node == last_launch.node;
    return end.node && (is_own || starts_early(end.node)) ? WM_ENDS_EARLY : WM_ORDINARY;
}

void wm_driver_note_launch(void *stream) { find_end(stream, &last_launch); }
