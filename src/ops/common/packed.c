#include "ops/common/packed.h"

#include <inttypes.h>

#include "families/table.h"
#include "ops/common/scales.h"

/* Raise it with any change to shared/packed.h, or to the numbers of the formats. An exported program may hold packed
 * weights, and is then refused. */
enum { LAYOUT_VERSION = 2 };
enum { K_AT = 24, SCALE_TYPE_AT = 48, FORMAT_AT = 52, VERSION_AT = 58 }; /* bits; N comes first */
_Static_assert(FORMAT_MXFP4 == 20 && FORMAT_COUNT <= 1 << (VERSION_AT - FORMAT_AT), "see LAYOUT_VERSION");

unsigned wm_packed_scale_types(wm_format format) {
    return wm_is_among(format, WM_MXFP4_FORMATS) ? WM_TYPE_BIT(WM_UINT8)
           : format.number == FORMAT_NVFP4       ? WM_TYPE_BIT(WM_E4M3)
                                                 : WIDE_TYPES;
}

int64_t wm_packing_number(wm_format format, i32 n, i32 k) {
    return n | (i64)k << K_AT | (i64)format.scale_type << SCALE_TYPE_AT | (i64)format.number << FORMAT_AT |
           (i64)LAYOUT_VERSION << VERSION_AT;
}

static int64_t all_headings_bytes(wm_format format, i32 n) {
    return (i64)wm_ceil_div(n, OCTET_ROWS) * wm_heading_bytes(wm_packing_of(format));
}

static int64_t strip_bytes(wm_format format, i32 n) {
    return (i64)wm_ceil_div(n, OCTET_ROWS) * wm_octet_bytes(wm_packing_of(format));
}

int64_t wm_packed_bytes(wm_format format, i32 n, i32 k) {
    return all_headings_bytes(format, n) + wm_ceil_div(k, PACKED_DEPTH) * strip_bytes(format, n);
}

static wm_status read_format(const char *name, u64 packing, wm_format *format) {
    const u64 number = packing >> FORMAT_AT & 63;
    *format = wm_formats[number < FORMAT_COUNT ? number : 0];
    format->scale_type = (i32)(packing >> SCALE_TYPE_AT & 15);
    if (packing >> VERSION_AT == LAYOUT_VERSION && wm_is_packed(format->type) &&
        WM_TYPE_BIT(format->scale_type) & wm_packed_scale_types(*format))
        return WM_OK;
    return WM_INVALID("%s has the packing %#" PRIx64
                      ": it must be what this version's wm_pack_layout gave. Pack the weights again",
                      name, (uint64_t)packing);
}

wm_status wm_read_packed(const char *name, const wm_tensor *bytes, int64_t packing, wm_packed *w) {
    WM_TRY(read_format(name, (u64)packing, &w->format));
    const i32 n = (i32)(packing & LARGEST_PACKED_SIZE), k = (i32)(packing >> K_AT & LARGEST_PACKED_SIZE);
    const bool is_grouped = bytes->rank > 1;
    const int64_t shape[] = {wm_size_from_end(bytes, 2), wm_packed_bytes(w->format, n, k)};
    WM_TRY(wm_check_shape(name, bytes, 1 + is_grouped, shape + !is_grouped, "[(G,) the bytes of its packing]"));
    if (shape[0] && shape[1] && !wm_view_of(bytes).is_vector)
        return WM_INVALID(
            "%s has address %p and strides %s: each packed matrix must be contiguous, and start on 16 bytes", name,
            bytes->data, wm_list(bytes->strides, bytes->rank).text);
    const wm_packing f = wm_packing_of(w->format);
    w->headings = *bytes;
    w->headings.rank++;
    w->headings.shape[is_grouped] = n;
    w->strips = w->headings;
    w->headings.shape[is_grouped + 1] = 1;
    w->headings.strides[is_grouped] = wm_heading_bytes(f) / OCTET_ROWS;
    w->strips.data = bytes->data ? (char *)bytes->data + all_headings_bytes(w->format, n) : NULL;
    w->strips.type = f.type;
    w->strips.shape[is_grouped + 1] = k;
    w->strips.strides[is_grouped] = wm_octet_bytes(f) / OCTET_ROWS;
    w->strips.strides[is_grouped + 1] = strip_bytes(w->format, n);
    return WM_OK;
}

/* The thresholds were measured on an H200. The usual arrangement decodes more slowly to FP8 than to 16 bits. */
wm_status wm_gains_by_fp8(const wm_call *call, const wm_problem *p, bool *gains) {
    int32_t arch;
    WM_TRY(wm_arch_of_call(call, &arch));
    const i32 least_rows = p->b.type != TYPE_E2M1_FOR_FP8 ? 56 : p->layout == LAYOUT_DENSE ? 9 : 0;
    *gains = p->k && p->k <= MOST_SHUFFLED_COLS &&
             (!arch || (arch == 90 && (p->group_rows >= least_rows || call->options.flags & WM_BATCH_INVARIANT)));
    return WM_OK;
}

wm_row_copy wm_add_fp8_rows(wm_call *call, wm_gate_params p, wm_format *format) {
    *format = wm_formats[FORMAT_E4M3_CHANNEL];
    format->scale_type = TYPE_FP32;
    p.rows.to = wm_take_values(call, *format, p.groups, p.capacity, p.rows.cols);
    p.rows.to_scale = wm_take_row_scales(call, p.groups, p.capacity);
    wm_add_step(call, &wm_shuffle_family, &p, sizeof p)->is_idle = !p.groups || !p.capacity || !p.rows.cols;
    return p.rows;
}
