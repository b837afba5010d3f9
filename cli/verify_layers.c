/* FP64 references for an expert layer and for the logits of attention. */
#include <stdlib.h>

#include "four_bit.h"
#include "shared/elements.h"
#include "shared/mqa.h"
#include "verify.h"

enum { SAMPLED_TOKENS = 4, SAMPLED_LOGITS = 1024 };

typedef struct {
    wm_view data, scale, bias;
    wm_format format;
    i32 depth, a_type;
    const wm_pack_args *given; /* NULL unless they are packed */
} matrices;

static matrices weights_of(const workload *w, bool is_second) {
    const wm_shape *s = w->shape;
    const wm_tensor *t = w->host.at;
    return (matrices){wm_view_of(&t[is_second ? B2 : B]),
                      wm_view_of(&t[is_second ? B2_SCALE : B_SCALE]),
                      wm_view_of(&t[is_second ? BIAS2 : BIAS]),
                      wm_scales_of_b(s),
                      (i32)(is_second ? s->n : s->k),
                      s->a_type,
                      wm_is_packed(s->b_type) ? &w->given[is_second] : NULL};
}

static double value_at(const matrices *m, i32 group, i32 row, i32 k) {
    if (m->given)
        return four_bit_value(m->given, m->a_type, group, row, k);
    const double scale =
        m->scale.type ? wm_get_scale(&m->scale, group, row / m->format.block_rows, k / m->format.block_depth) : 1;
    return scale * wm_get_wide(&m->data, group, row, k);
}

static double dot(const matrices *m, i32 group, i32 row, const double *x) {
    double sum = m->bias.type ? wm_get(&m->bias, 0, group, row) : 0;
    for (i32 k = 0; k < m->depth; k++)
        sum += value_at(m, group, row, k) * x[k];
    return sum;
}

static double activated(double x, i32 activation) {
    if (activation == WM_GELU_TANH)
        return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    return activation == WM_RELU2 ? pow(fmax(x, 0), 2) : wm_activate(x, activation, 0);
}

/* `x` has room for H + H + I values. Activations are not quantised here, so the bound allows for that. */
static wm_status compare_token(const workload *w, i32 group, i32 token, double *x, tally *t) {
    const wm_shape *s = w->shape;
    const matrices tokens = {wm_view_of(&w->host.at[A]), wm_view_of(&w->host.at[A_SCALE]), .format = wm_scales_of_a(s)};
    const matrices w1 = weights_of(w, false), w2 = weights_of(w, true);
    const i32 pitch = s->gate == GATE_INTERLEAVED ? 2 : 1, to_up = s->gate == GATE_INTERLEAVED ? 1 : (i32)s->n;
    const wm_view ids = wm_view_of(&w->host.at[INDEX]), weights = wm_view_of(&w->host.at[WEIGHTS]),
                  d = wm_view_of(&w->host.at[D]);
    double *y = x + s->k, *h = y + s->k, errors = 0, squares = 0;
    for (i32 k = 0; k < s->k; k++) {
        x[k] = value_at(&tokens, group, token, k);
        y[k] = 0;
    }
    for (i32 choice = 0; choice < s->top_k; choice++) {
        const i32 expert =
            weights.type ? wm_read_index(ids.data, ids.type == WM_INT64, wm_offset(&ids, 0, token, choice)) : group;
        if (expert >= s->groups) /* It is another GPU's. */
            continue;
        for (i32 i = 0; i < s->n; i++)
            h[i] = activated(dot(&w1, expert, pitch * i, x), s->activation) *
                   (s->gate == NO_GATE ? 1 : dot(&w1, expert, pitch * i + to_up, x));
        for (i32 k = 0; k < s->k; k++)
            y[k] += (weights.type ? wm_get(&weights, 0, token, choice) : 1) * dot(&w2, expert, k, h);
    }
    for (i32 k = 0; k < s->k; k++) {
        errors += pow(wm_get(&d, group, token, k) - y[k], 2);
        squares += y[k] * y[k];
    }
    *t = (tally){t->errors + errors, t->squares + squares, t->count + s->k};
    if (sqrt(errors) <= (w1.scale.type || s->precision ? 0.15 : 0.02) * sqrt(squares))
        return WM_OK;
    return WM_FAIL(WM_DRIVER_ERROR, "WRONG RESULT in group %d, row %d: it is %.3g from FP64's, whose norm is %.3g",
                   group, token, sqrt(errors), sqrt(squares));
}

wm_status compare_moe(const workload *w, tally *t) {
    const i32 m = wm_size_from_end(&w->host.at[A], 2);
    double *room = calloc((size_t)(2 * w->shape->k + w->shape->n + 1), sizeof *room);
    wm_status status = room ? WM_OK : WM_NO_MEMORY();
    for (int i = 0; i < SAMPLED_TOKENS && w->valid_rows && status == WM_OK; i++) {
        const int64_t at = sampled_row(w, i, SAMPLED_TOKENS);
        status = compare_token(w, (i32)(at / m), (i32)(at % m), room, t);
    }
    free(room);
    return status;
}

wm_status compare_logits(const workload *w, tally *t) {
    const wm_mqa_params *p = (const wm_mqa_params *)&w->on_host.steps->params;
    uint64_t state = 2;
    for (int i = 0; i < SAMPLED_LOGITS && w->rows && p->cols; i++) {
        const i32 query = (i32)sampled_row(w, i, SAMPLED_LOGITS), col = (i32)(next_random(&state) % (u32)p->cols);
        i32 key = col;
        const i32 page = p->pages.type ? wm_page_of(p, query / p->queries, col, &key) : 0;
        double sum = 0, magnitude = 0;
        for (i32 head = 0; head < p->heads; head++) {
            const double weight = (double)wm_get(&p->weights, 0, query, head) * wm_get(&p->key_scale, 0, page, key);
            double product = 0;
            for (i32 k = 0; k < p->depth; k++) {
                const double term = (double)wm_get(&p->q, query, head, k) * wm_get(&p->keys, page, key, k);
                product += term;
                magnitude += fabs(weight * term);
            }
            sum += weight * fmax(0, product);
        }
        WM_TRY(compare_value("LOGIT", (i32[]){0, query, col}, wm_get(&p->logits, 0, query, col), sum,
                             0x1p-12 * magnitude + 0x1p-7 * fabs(sum), t));
    }
    return WM_OK;
}
