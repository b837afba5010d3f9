/* Tensor maps. */
#include "driver/api.h"
#include "driver/driver.h"

/* As TFLOAT32, TMA rounds what it loads. wgmma would only cut the low bits off. */
static CUtensorMapDataType map_type(cuuint64_t bytes) {
    return bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
           : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                        : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
}

static CUtensorMapL2promotion promotion(bool reads_ahead) {
    return reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
}

/* Drivers up to CUDA 13.1 may set a bit that is only right for tensors of 128 KB or more. NVIDIA's CUTLASS clears it
 * for smaller ones, and so does this. */
static void mend_if_small(const cuuint64_t *sizes, const cuuint64_t *strides, int rank, cuuint64_t bytes,
                          wm_tensor_map *map) {
    double span = (double)(sizes[0] * bytes);
    for (int i = 1; i < rank; i++)
        span += (double)(sizes[i] - 1) * (double)strides[i - 1];
    if (span < 128 << 10 && wm_driver_version() <= 13010)
        map->words[1] &= ~((u64)1 << 21);
}

wm_status wm_driver_map(const wm_view *view, wm_map_shape shape, wm_tensor_map *map) {
    _Static_assert(sizeof(CUtensorMap) == sizeof(wm_tensor_map), "the kernels' tensor map is not the driver's");
    const cuuint64_t bytes = (cuuint64_t)wm_type_bytes(view->type), box_bytes = bytes * (cuuint64_t)shape.box_cols;
    /* A dimension of size 1 has stride 0 in a view, and TMA wants a real one. */
    const cuuint64_t row_bytes =
        view->row_stride ? (cuuint64_t)view->row_stride * bytes : ((cuuint64_t)shape.cols * bytes + 15) / 16 * 16;
    const cuuint64_t group_bytes = view->group_stride ? (cuuint64_t)view->group_stride * bytes : row_bytes;
    const bool has_strips = shape.box_strips;
    const cuuint64_t sizes[] = {(cuuint64_t)(has_strips ? shape.box_cols : shape.cols), (cuuint64_t)shape.rows,
                                (cuuint64_t)(has_strips ? shape.cols / shape.box_cols : shape.groups),
                                (cuuint64_t)shape.groups};
    const cuuint64_t strides[] = {row_bytes, has_strips ? box_bytes : group_bytes, group_bytes};
    const cuuint32_t box[] = {(cuuint32_t)shape.box_cols, (cuuint32_t)shape.box_rows,
                              (cuuint32_t)wm_max(1, shape.box_strips), 1},
                     skips[] = {1, 1, 1, 1};
    const CUtensorMapSwizzle swizzle = !shape.swizzles ? CU_TENSOR_MAP_SWIZZLE_NONE
                                       : box_bytes == 128 || shape.swizzles == AS_WHOLE_LINES
                                           ? CU_TENSOR_MAP_SWIZZLE_128B
                                       : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                         : CU_TENSOR_MAP_SWIZZLE_32B;
    WM_TRY(WM_CUDA_CALL(cuTensorMapEncodeTiled, (CUtensorMap *)map, map_type(bytes), 3 + has_strips, view->data, sizes,
                        strides, box, skips, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion(shape.reads_ahead),
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    mend_if_small(sizes, strides, 3 + has_strips, bytes, map);
    return WM_OK;
}

wm_status wm_driver_map_pixels(const wm_view *view, const wm_pixel_map_shape *s, wm_tensor_map *map) {
    const cuuint64_t bytes = (cuuint64_t)wm_type_bytes(view->type);
    const cuuint64_t sizes[] = {(cuuint64_t)s->channels, (cuuint64_t)s->sizes[ACROSS], (cuuint64_t)s->sizes[DOWN],
                                (cuuint64_t)s->images};
    const i64 given[] = {view->row_stride, view->scan_stride, view->group_stride};
    cuuint64_t strides[3];
    for (int i = 0; i < 3; i++)
        strides[i] = (given[i] ? (cuuint64_t)given[i] : sizes[0]) * bytes;
    const int first[] = {s->first_corner[ACROSS], s->first_corner[DOWN]},
              last[] = {s->last_corner[ACROSS], s->last_corner[DOWN]};
    const cuuint32_t skips[] = {1, (cuuint32_t)s->strides[ACROSS], (cuuint32_t)s->strides[DOWN], 1};
    WM_TRY(WM_CUDA_CALL(cuTensorMapEncodeIm2col, (CUtensorMap *)map, map_type(bytes), 4, view->data, sizes, strides,
                        first, last, (cuuint32_t)s->box_channels, (cuuint32_t)s->box_pixels, skips,
                        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion(s->reads_ahead),
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    mend_if_small(sizes, strides, 4, bytes, map);
    return WM_OK;
}
