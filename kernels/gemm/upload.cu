/* Writes the problems of its own argument to a table. On Hopper, three more warps can make each one's tensor maps. */
#include "ptx/control.h"
#include "ptx/shared_memory.h"
#include "ptx/tensor_map.h"
#include "shared/lists.h"

/* A dimension that is empty or has one line is never stepped along, but TMA wants a real size and stride. */
WM_INLINE void describe_matrix(const wm_upload_params *p, const wm_table_entry *e, i32 which, u32 map) {
    const bool is_d = which == MAP_OF_D, is_across_k = !is_d && p->is_across_k[which];
    const bool is_column_major = is_across_k == (which == MAP_OF_A) && !is_d;
    const i32 matrix = is_d ? TABLE_D : which, bytes = is_d ? 2 : p->operand_bytes;
    const i32 rows = wm_max(1, (i32)(which == MAP_OF_B ? e->k : e->m));
    const i32 cols = wm_max(1, (i32)(which == MAP_OF_A ? e->k : e->n));
    const i32 items = is_column_major ? rows : cols;
    const i64 pitch = is_column_major ? e->matrices[matrix].col_stride : e->matrices[matrix].row_stride;
    map_set_address(map, e->matrices[matrix].address);
    map_set_sizes(map, items, is_column_major ? cols : rows, ((pitch ? pitch : items) * bytes + 15) / 16 * 16);
    map_set_box(map, LINE_BYTES / bytes,
                is_d ? 16 : wm_listed_box_rows(p->box_rows[which], which == MAP_OF_A ? e->m : e->n, is_across_k));
    if (is_d)
        map_set_16_bits(map);
}

WM_INLINE void make_map(const wm_upload_params *p, const wm_table_entry *e, i32 which, wm_mapped_entry *row) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ wm_tensor_map maps[LISTED_MAPS];
    if (elect_one()) {
        maps[which] = p->model;
        describe_matrix(p, e, which, address_of(&maps[which]));
    }
    __syncwarp();
    wait_for_previous_kernel();
    map_publish(&row->maps[which], address_of(&maps[which]));
    __syncwarp();
#endif
}

extern "C" __global__ void __launch_bounds__(UPLOAD_THREADS)
    warpmill_kernel(const __grid_constant__ wm_upload_params p) {
    const i32 warp = uniform((i32)threadIdx.x / 32), lane = lane_index();
    for (i32 i = (i32)blockIdx.x; i < p.count; i += (i32)gridDim.x) {
        char *row = p.to + (i64)i * p.row_bytes;
        if (warp == LISTED_MAPS) {
            const i64 word = ((const i64 *)&p.entries[i])[wm_min(lane, TABLE_WORDS - 1)];
            wait_for_previous_kernel();
            let_next_kernel_start();
            if (lane < TABLE_WORDS)
                ((i64 *)row)[lane] = word;
        } else if (p.operand_bytes) {
            make_map(&p, &p.entries[i], warp, (wm_mapped_entry *)row);
        }
    }
    wait_for_previous_kernel(); /* Even a block with nothing to do must outlast that. */
    let_next_kernel_start();
}
