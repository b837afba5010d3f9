/* The library's use of the CUDA driver, in its own types. Nothing here runs until a GPU is asked for. */
#pragma once
#include "base/device.h"
#include "shared/params.h"

/* Loads and initialises the driver. The other functions need this to have succeeded. */
wm_status wm_driver_count_devices(int *count);

/* Such as 13000 for CUDA 13.0; 0 if there is no driver. It initialises nothing, so it is safe before a fork. */
int wm_driver_version(void);

wm_status wm_driver_describe(int index, wm_device *device);

/* Whether the thread's current context is on the device. */
wm_status wm_driver_has_context(int index, bool *has_one);

/* Makes sure that the thread has a context on the device: the caller's own if it is there, else the primary one. */
wm_status wm_driver_enter(int index, bool *switched);
void wm_driver_leave(bool switched);

/* A loaded kernel. It serves every context of its device, and stays loaded since captured graphs may refer to it. */
typedef struct wm_kernel wm_kernel;

typedef struct {
    int shared_bytes; /* the most that it will be launched with */
    int registers;    /* It is refused if it starts with fewer. */
    bool gives_up_l1;
} wm_kernel_needs;

wm_status wm_driver_load(int index, const void *cubin, wm_kernel_needs needs, wm_kernel **kernel);

enum { AS_WHOLE_LINES = 2 }; /* A box's rows lie and are swizzled as if they had 128 bytes, however few they have. */

/* Maps a view of `groups` x `rows` x `cols` for TMA. Rows of 32, 64 or 128 bytes in a box are swizzled if asked. */
typedef struct {
    int32_t groups, rows, cols, box_rows, box_cols;
    int32_t swizzles;   /* false, true or AS_WHOLE_LINES */
    bool reads_ahead;   /* a miss fetches 256 bytes into L2, not 128 */
    int32_t box_strips; /* If not 0, the map is [group, strip, row, box_cols], and a box has so many strips. */
} wm_map_shape;

wm_status wm_driver_map(const wm_view *view, wm_map_shape shape, wm_tensor_map *map);

/* Maps images for TMA's im2col mode, in swizzled lines. Pairs are down and across. Windows are `strides` apart, and
 * their corners run from `first_corner` to `last_corner` past the last pixel. */
typedef struct {
    int32_t images, channels, sizes[2], strides[2], first_corner[2], last_corner[2], box_pixels, box_channels;
    bool reads_ahead;
} wm_pixel_map_shape;

wm_status wm_driver_map_pixels(const wm_view *view, const wm_pixel_map_shape *shape, wm_tensor_map *map);

typedef struct {
    int32_t blocks, cluster_blocks, threads, shared_bytes;
    bool uses_pdl;
} wm_launch;

wm_status wm_driver_launch(wm_kernel *kernel, const wm_launch *launch, void *params, void *stream);
