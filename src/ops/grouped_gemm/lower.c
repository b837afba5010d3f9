/* wm_grouped_gemm. Lists are checked and turned into a table, and from there on both forms are the same. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "families/upload.h"
#include "ops/common/gemm_step.h"
#include "shared/lists.h"

_Static_assert(sizeof(wm_gemm_problem) == sizeof(wm_table_entry) && sizeof(wm_table_entry) == TABLE_WORDS * sizeof(i64),
               "the public table differs from the kernels'");
_Static_assert(sizeof(wm_mapped_entry) == WM_LISTED_PROBLEM_BYTES, "the header promises another size");

enum { MATRICES = 4, UNKNOWN_SIZE = 1024, MOST_LISTED = 1 << 24 };
static const char *const MATRIX_NAMES[MATRICES] = {"a", "b", "c", "d"};

static i32 order_of_a(uint32_t flags) { return flags & WM_A_IS_COLUMN_MAJOR ? ORDER_ACROSS_K : ORDER_ALONG_K; }
static i32 order_of_b(uint32_t flags) { return flags & WM_B_IS_COLUMN_MAJOR ? ORDER_ALONG_K : ORDER_ACROSS_K; }

/* ---- The table ---- */

static wm_status check_types(const wm_grouped_gemm_args *x, const char *const names[MATRICES]) {
    const int32_t types[MATRICES] = {x->a_type, x->b_type, x->c_type, x->d_type};
    const unsigned results = wm_result_types_for(x->a_type);
    const unsigned allowed[MATRICES] = {OPERAND_TYPES, wm_b_types_for(x->a_type), results | OPTIONAL, results};
    for (int i = 0; i < MATRICES; i++)
        if ((uint32_t)types[i] > WM_INT8 || !(allowed[i] & WM_TYPE_BIT(types[i])))
            return wm_refuse_type(&(wm_argument){names[i], &(wm_tensor){.type = types[i]}, allowed[i], false, NULL});
    return WM_OK;
}

static wm_status check_table(const wm_grouped_gemm_args *x, wm_call *call) {
    const wm_argument tensors[] = {{"table", &x->table, WM_TYPE_BIT(WM_INT64), false, NULL},
                                   {"status", &x->status, WM_TYPE_BIT(WM_INT32) | OPTIONAL, true, NULL}};
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(wm_check_shape("table", &x->table, 2, (int64_t[]){wm_size_from_end(&x->table, 2), TABLE_WORDS},
                          "a wm_gemm_problem in each row"));
    if (x->table.shape[0] && x->table.strides[1] != 1)
        return WM_INVALID("table has strides %s: the last must be 1", wm_list(x->table.strides, 2).text);
    if (x->count || x->a || x->b || x->c || x->d)
        return WM_INVALID("count is %" PRId64 ": it must be 0, and the lists NULL, as there is a table", x->count);
    WM_TRY(check_types(x, MATRIX_NAMES));
    WM_TRY(wm_check_hint("expected_m", x->expected_m));
    WM_TRY(wm_check_hint("expected_n", x->expected_n));
    WM_TRY(wm_check_hint("expected_k", x->expected_k));
    return wm_check_memory(tensors, WM_COUNT(tensors), call);
}

/* ---- The lists ---- */

typedef char item_name[16];

/* `items` gets the problem's matrices, and `names` the text that they point to. */
static wm_status check_problem(const wm_grouped_gemm_args *x, int64_t i, wm_argument *items, item_name *names,
                               wm_call *call) {
    static const wm_tensor LEFT_OUT = {0};
    static const char *const RULES[MATRICES] = {"[M, b's K]", "[K, N]", "[M, N]", "[M, N]"};
    const wm_tensor *const lists[MATRICES] = {x->a, x->b, x->c, x->d};
    const int64_t m = wm_size_from_end(&x->a[i], 2), n = wm_size_from_end(&x->b[i], 1),
                  k = wm_size_from_end(&x->b[i], 2);
    const int64_t shapes[MATRICES][2] = {{m, k}, {k, n}, {m, n}, {m, n}};
    for (int which = 0; which < MATRICES; which++) {
        const wm_tensor *list = lists[which];
        snprintf(names[which], sizeof *names, "%s[%d]", MATRIX_NAMES[which], (int)i);
        items[which] =
            (wm_argument){names[which], list ? &list[i] : &LEFT_OUT, list ? WM_TYPE_BIT(list->type) : OPTIONAL,
                          which == TABLE_D, x->c ? &x->c[i] : NULL};
        WM_TRY(wm_read_tensors((wm_argument[]){{"a[0]", x->a, OPERAND_TYPES, false, NULL}, items[which]}, 2, call));
    }
    for (int which = 0; which < MATRICES; which++) {
        const int in_turn = which < 2 ? 1 - which : which; /* b first, since the others are held to it */
        WM_TRY(wm_check_shape(items[in_turn].name, items[in_turn].tensor, 2, shapes[in_turn], RULES[in_turn]));
    }
    if (m * n > (int64_t)1 << 36)
        return WM_FAIL(WM_UNSUPPORTED, "%s has shape %s: M * N may not pass 2^36", names[TABLE_D],
                       wm_list(shapes[TABLE_D], 2).text);
    return WM_OK;
}

static wm_status check_problems(const wm_grouped_gemm_args *x, wm_call *call) {
    const size_t count = (size_t)x->count * MATRICES;
    wm_argument *items = malloc((count + 1) * sizeof *items);
    item_name *names = malloc(count * sizeof *names);
    wm_status status = items && names ? WM_OK : WM_NO_MEMORY();
    for (int64_t i = 0; status == WM_OK && i < x->count; i++)
        status = check_problem(x, i, items + i * MATRICES, names + i * MATRICES, call);
    if (status == WM_OK) {
        items[count] = (wm_argument){"status", &x->status, WM_TYPE_BIT(WM_INT32) | OPTIONAL, true, NULL};
        status = wm_read_tensors((wm_argument[]){items[0], items[count]}, 2, call);
    }
    if (status == WM_OK)
        status = wm_check_much_memory(items, count + 1, call);
    free(items);
    free(names);
    return status;
}

/* Sets the types, flags and typical sizes that a table's caller would give. Large problems count for more. */
static void summarise_lists(wm_grouped_gemm_args *x) {
    double work = 0, area = 0, columns = 0, rows = 0, a_vote = 0, b_vote = 0;
    for (int64_t i = 0; i < x->count; i++) {
        const wm_tensor *a = &x->a[i], *b = &x->b[i];
        const double own_area = (double)a->shape[0] * (double)b->shape[1], own_work = own_area * (double)a->shape[1];
        work += own_work;
        area += own_area;
        rows += own_area > 0 ? (double)a->shape[0] : 0;
        columns += own_area * (double)b->shape[1];
        a_vote += a->strides[0] < a->strides[1] ? own_work : -own_work;
        b_vote += b->strides[0] < b->strides[1] ? own_work : -own_work;
    }
    x->expected_m = (int64_t)ceil(fmax(1, rows / (double)x->count));
    x->expected_n = (int64_t)ceil(fmax(1, columns / fmax(1, area)));
    x->expected_k = (int64_t)ceil(fmax(1, work / fmax(1, area)));
    x->flags = (x->flags & WM_TF32) | (a_vote > 0 ? WM_A_IS_COLUMN_MAJOR : 0) | (b_vote > 0 ? WM_B_IS_COLUMN_MAJOR : 0);
}

static bool fits_tma(const wm_tensor *matrix, bool is_column_major) {
    const wm_view view = wm_view_of(matrix), turned = wm_transposed(view, (i32)matrix->shape[0]);
    return !matrix->shape[0] || !matrix->shape[1] ||
           wm_fits_tma(is_column_major ? &turned : &view, 1, (i32)matrix->shape[is_column_major]);
}

/* One kernel takes them all, so each has to lie as most do. */
static bool all_fit_tma(const wm_grouped_gemm_args *x) {
    for (int64_t i = 0; i < x->count; i++)
        if (x->d[i].shape[0] && x->d[i].shape[1] &&
            (x->d[i].shape[1] % 8 || !fits_tma(&x->a[i], x->flags & WM_A_IS_COLUMN_MAJOR) ||
             !fits_tma(&x->b[i], x->flags & WM_B_IS_COLUMN_MAJOR) || !fits_tma(&x->d[i], false) ||
             (x->c && !fits_tma(&x->c[i], false))))
            return false;
    return true;
}

/* Whether most of the work has that operand off 16 bytes, so that it is loaded an element at a time. */
static bool is_mostly_odd(const wm_grouped_gemm_args *x, const wm_tensor *list, bool is_column_major) {
    double vote = 0;
    for (int64_t i = 0; i < x->count; i++)
        vote += (fits_tma(&list[i], is_column_major) ? -1.0 : 1.0) * (double)x->d[i].shape[0] *
                (double)x->d[i].shape[1] * (double)x->b[i].shape[0];
    return vote > 0;
}

static wm_status add_upload(wm_grouped_gemm_args *x, wm_call *call, bool *has_maps) {
    int32_t arch;
    WM_TRY(wm_arch_of_call(call, &arch));
    const i32 type = x->a_type == WM_FP32 && x->flags & WM_TF32 ? TYPE_TF32 : x->a_type;
    *has_maps = wm_gains_by_maps(type, order_of_a(x->flags), order_of_b(x->flags), arch) &&
                x->workspace_bytes >= x->count * WM_LISTED_PROBLEM_BYTES &&
                (uintptr_t)x->workspace % _Alignof(wm_mapped_entry) == 0 && all_fit_tma(x);
    const i32 row_bytes = *has_maps ? sizeof(wm_mapped_entry) : sizeof(wm_table_entry);
    x->table.data = wm_take_scratch(call, x->count * row_bytes);
    const wm_lists lists = {{x->a, x->b, x->c, x->d}, x->table.data, (i32)x->count, row_bytes};
    wm_add_step(call, &wm_upload_family, &lists, sizeof lists);
    return WM_OK;
}

static wm_status read_lists(wm_grouped_gemm_args *x, wm_call *call, bool *has_maps) {
    if (x->count < 0 || x->count > MOST_LISTED)
        return WM_INVALID("count is %" PRId64 ": it must be from 0 to 2^24", x->count);
    if (x->count == 0) {
        x->a_type = x->b_type = x->c_type = x->d_type = WM_FP32;
        return WM_OK;
    }
    if (!x->a || !x->b || !x->d)
        return WM_INVALID("%s is NULL: without a table it is required", !x->a ? "a" : !x->b ? "b" : "d");
    x->a_type = x->a->type;
    x->b_type = x->b->type;
    x->c_type = x->c ? x->c->type : WM_NONE;
    x->d_type = x->d->type;
    WM_TRY(check_types(x, (const char *const[]){"a[0]", "b[0]", "c[0]", "d[0]"}));
    WM_TRY(wm_read_workspace(x->workspace, x->workspace_bytes, call));
    WM_TRY(check_problems(x, call));
    summarise_lists(x);
    return add_upload(x, call, has_maps);
}

/* ---- Both ---- */

static i32 typical(int64_t hint) { return hint ? (i32)(hint < 1 << 18 ? hint : 1 << 18) : UNKNOWN_SIZE; }

wm_status wm_lower_grouped_gemm(const void *args, wm_call *call) {
    wm_grouped_gemm_args x;
    WM_TRY(WM_READ_ARGS(wm_grouped_gemm_args, args, activation, &x));
    WM_TRY(wm_check_flags("args", x.flags, WM_TF32 | WM_A_IS_COLUMN_MAJOR | WM_B_IS_COLUMN_MAJOR));
    bool has_maps = false;
    WM_TRY(x.table.type ? check_table(&x, call) : read_lists(&x, call, &has_maps));
    wm_step *step = wm_add_gemm(call, 0);
    wm_gemm_params *g = &step->params.gemm;
    WM_TRY(wm_read_formula(x.alpha, x.beta, x.slope, x.activation, x.c_type, g));
    WM_TRY(wm_check_status_word(&x.status));
    step->problem = (wm_problem){.layout = LAYOUT_TABLE,
                                 .m = typical(x.expected_m),
                                 .n = typical(x.expected_n),
                                 .k = typical(x.expected_k),
                                 .groups = x.table.type ? wm_size_from_end(&x.table, 2) : (i32)x.count,
                                 .a_order = order_of_a(x.flags),
                                 .b_order = order_of_b(x.flags),
                                 .d_fits_tma = has_maps,
                                 .aligned_results = has_maps};
    if (!has_maps && is_mostly_odd(&x, x.a, x.flags & WM_A_IS_COLUMN_MAJOR))
        step->problem.a_order += ORDER_ODD_ALONG_K;
    if (!has_maps && is_mostly_odd(&x, x.b, x.flags & WM_B_IS_COLUMN_MAJOR))
        step->problem.b_order += ORDER_ODD_ALONG_K;
    wm_view *const views[MATRICES] = {&g->a, &g->b, &g->c, &g->d};
    const int32_t types[MATRICES] = {x.a_type, x.b_type, g->beta == 0 ? WM_NONE : x.c_type, x.d_type};
    for (int i = 0; i < MATRICES; i++) {
        views[i]->type = types[i];
        g->schedule.table_bytes[i] = (u8)(types[i] ? wm_type_bytes(types[i]) : 0);
    }
    g->schedule.index = x.table.data;
    g->schedule.index_stride = has_maps ? sizeof(wm_mapped_entry) / sizeof(i64) : TABLE_WORDS;
    if (x.table.type)
        WM_TRY(wm_read_index_stride("table", &x.table, &g->schedule.index_stride));
    g->schedule.status = x.status.type ? x.status.data : NULL;
    return wm_close_gemm(call, 0, x.flags & WM_TF32, step);
}
