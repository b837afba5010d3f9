/* What the files that lower wm_moe_backward share. */
#pragma once
#include "ops/moe/in_fp8.h"
#include "ops/moe_backward/scratch.h"

/* The places of its GEMMs in a plan, by what each gives. */
enum { PLACE_D_H, PLACE_D_W2, PLACE_D_W1, PLACE_D_X, BACKWARD_PLACES };

typedef struct {
    wm_layer_steps steps; /* Its layer's `out` is d_out. */
    wm_moe_backward_args x;
    i32 type;  /* of 16 bits, that rows are rounded to */
    i32 depth; /* of all the experts' rows, as a GEMM sums over them */
    wm_dispatch_params dispatch;
    wm_list_rows_params lists;
} wm_backward;

/* One of a GEMM, which has its depth along its rows. */
typedef struct {
    wm_quantized values;
    wm_format format;
} wm_operand;

/* A matrix with a row for each slot, in the forms that were asked for. */
typedef struct {
    wm_view plain; /* in 16 bits */
    wm_operand straight, turned;
    i32 cols;
    const i32 *source_of_row; /* if the forms have only a row for each token, for a GEMM to gather */
} wm_rows;

enum { FORM_PLAIN = 1, FORM_STRAIGHT = 2, FORM_TURNED = 4 };

/* ---- check.c ---- */

wm_status wm_check_moe_backward(const void *args, wm_backward *b);

/* ---- rows.c ---- */

/* If it `gathers`, returns d_out as a GEMM does that. */
wm_rows wm_add_lists(wm_backward *b, bool gathers);

wm_view wm_take_rows(const wm_backward *b, i32 type, i32 cols);

/* Room for the FP8 forms. */
wm_rows wm_take_forms(const wm_backward *b, i32 cols, unsigned forms);

/* Adds the step that fills that room with d_kept, and h after it. */
void wm_add_gradient_quantizer(const wm_backward *b, const wm_gate_gradient_params *gradient, const wm_rows *to);

/* Of rows that are there in 16 bits. */
wm_rows wm_add_forms(const wm_backward *b, wm_view plain, i32 cols, unsigned forms);

/* Of tokens, each times its weight if `weights` is given. `beside` is optional. */
wm_rows wm_add_rows_of_tokens(const wm_backward *b, const wm_tensor *tokens, wm_view weights, unsigned forms,
                              wm_step *beside);

/* The same, only turned, for the gradient of weights in that place. Its GEMM gathers them if it can. */
wm_rows wm_add_turned_tokens(const wm_backward *b, i32 place, const wm_tensor *tokens, wm_view weights,
                             wm_step *beside);

/* Columns `first` on, where that is a multiple of 128 if they are in FP8. */
wm_rows wm_cols_of(wm_rows rows, i32 first, i32 cols);

/* ---- gemms.c ---- */

/* Weights with their depth along their rows. Frozen ones are decoded as they are used, and have no values here. */
wm_operand wm_add_transposed(const wm_backward *b, const wm_tensor *w, wm_step *beside);

/* d = rows @ w[expert] for the GEMM of that place, where w is from wm_add_transposed. */
wm_status wm_add_products(const wm_backward *b, i32 place, const wm_rows *rows, const wm_operand *w, wm_view d,
                          bool adds);

/* d[expert] = its rows of `left`, transposed, @ those of `right`. If d is given, it adds a step, which `gemm` gets. */
wm_status wm_add_weight_gradient(const wm_backward *b, i32 place, const wm_rows *left, const wm_rows *right,
                                 const wm_tensor *d, wm_step **gemm);
