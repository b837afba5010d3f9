#include "plan/tuning.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sealed.h"
#include "plan/family.h"

#define TITLE "warpmill-tuning"
enum { FORMAT = 1 };

static const struct {
    const char *label;
    size_t offset;
} FIELDS[] = {
    {" rows=", offsetof(wm_tuned_plan, group_rows)},
    {" n=", offsetof(wm_tuned_plan, n)},
    {" k=", offsetof(wm_tuned_plan, k)},
    {" groups=", offsetof(wm_tuned_plan, groups)},
    {" sms=", offsetof(wm_tuned_plan, sms)},
};

wm_tuned_plan wm_tuning_key(const wm_problem *p, const wm_device *device) {
    static const char *const SCALED[] = {"fp8-gemm", "fp8-contiguous", "fp8-offsets", "fp8-masked"};
    static const char *const PASSES[] = {NULL, "conv2d-fprop", "conv2d-dgrad", "conv2d-wgrad"};
    wm_tuned_plan key = {"", p->group_rows, p->n, p->k, p->groups, wm_usable_sms(p, device), {0}};
    if (p->scaling == SCALING_BLOCKS && p->layout <= LAYOUT_MASKED) {
        snprintf(key.operation, sizeof key.operation, "%s", SCALED[p->layout]);
    } else {
        const char *name = p->conv.pass                   ? PASSES[p->conv.pass]
                           : p->layout == LAYOUT_K_SHARES ? "hc-prenorm"
                           : p->layout == LAYOUT_TABLE    ? "grouped-gemm"
                           : wm_groups_k(p->layout)       ? "k-grouped-gemm"
                           : wm_is_dense(p->layout)       ? "gemm"
                                                          : "segment-gemm";
        /* The bits of b's type; then for a and b, whether elements are adjacent along K, across it, or unaligned. */
        snprintf(key.operation, sizeof key.operation, "%s:%d%c%c", name, 8 * wm_type_bytes(p->b_type),
                 "kmuu"[p->a_form], "knuu"[p->b_form]);
    }
    return key;
}

/* Reads up to the first blank. */
static bool read_operation(const char **line, wm_tuned_plan *entry) {
    static const char *const NAMES[] = {"fp8-gemm ",   "fp8-contiguous ", "fp8-offsets ",  "fp8-masked ",
                                        "gemm:",       "segment-gemm:",   "grouped-gemm:", "k-grouped-gemm:",
                                        "hc-prenorm:", "conv2d-fprop:",   "conv2d-dgrad:", "conv2d-wgrad:"};
    const size_t length = strcspn(*line, " ");
    bool is_known = false;
    for (size_t i = 0; i < WM_COUNT(NAMES); i++)
        is_known = is_known || !strncmp(*line, NAMES[i], strlen(NAMES[i]));
    if (!is_known || length >= sizeof entry->operation)
        return false;
    memcpy(entry->operation, *line, length);
    *line += length;
    return true;
}

wm_status wm_add_tuned_plan(wm_tuning *tuning, const wm_tuned_plan *entry) {
    size_t at = 0;
    while (at < tuning->count && memcmp(&tuning->entries[at], entry, offsetof(wm_tuned_plan, config)) != 0)
        at++;
    if (at == tuning->count) {
        wm_tuned_plan *grown = realloc(tuning->entries, (at + 1) * sizeof *grown);
        if (!grown)
            return WM_NO_MEMORY();
        tuning->entries = grown;
        tuning->count++;
    }
    tuning->entries[at] = *entry;
    return WM_OK;
}

static wm_status parse_entry(const char *line, wm_tuning *tuning) {
    wm_tuned_plan entry = {.n = 0};
    bool is_right = read_operation(&line, &entry);
    for (size_t i = 0; is_right && i < WM_COUNT(FIELDS); i++) {
        int64_t value = 0;
        is_right = wm_skip(&line, FIELDS[i].label) && wm_read_number(&line, INT32_MAX, &value);
        *(i32 *)((char *)&entry + FIELDS[i].offset) = (i32)value;
    }
    if (!is_right || !wm_skip(&line, " "))
        return WM_INVALID("it is not an operation, its sizes and a plan");
    WM_TRY(wm_parse_config(line, &entry.config));
    return wm_add_tuned_plan(tuning, &entry);
}

static void write_heading(const wm_device *device, wm_text *text) {
    wm_append(text, TITLE " %d\ncard sm_%d sms=%d %s\n", FORMAT, device->arch, device->sms, device->name);
}

static wm_status parse_body(char *body, const wm_device *device, wm_tuning *tuning) {
    wm_text heading = {0};
    write_heading(device, &heading);
    if (heading.failed)
        return WM_NO_MEMORY();
    wm_lines theirs = {body, 0}, ours = {heading.data, 0};
    wm_next_line(&theirs);
    wm_next_line(&ours);
    const char *card = wm_next_line(&theirs), *our_card = wm_next_line(&ours);
    wm_status status = WM_OK;
    if (!card || strcmp(card, our_card) != 0)
        status = WM_INVALID("it is for another card: it says \"%s\", and this is \"%s\"", card ? card : "", our_card);
    for (const char *line; status == WM_OK && (line = wm_next_line(&theirs));)
        if ((status = parse_entry(line, tuning)) != WM_OK)
            wm_set_error("in \"%s\", %s", line, wm_last_error());
    free(heading.data);
    return status;
}

wm_status wm_parse_tuning(char *text, size_t bytes, const wm_device *device, wm_tuning *tuning) {
    wm_text body = {0};
    wm_status status = wm_unseal(text, bytes, TITLE, FORMAT, &body);
    if (status == WM_OK)
        status = parse_body(body.data, device, tuning);
    free(body.data);
    if (status != WM_OK) {
        free(tuning->entries);
        *tuning = (wm_tuning){0};
    }
    return status;
}

void wm_write_tuning(const wm_tuning *tuning, const wm_device *device, wm_text *text) {
    write_heading(device, text);
    for (size_t i = 0; i < tuning->count; i++) {
        const wm_tuned_plan *entry = &tuning->entries[i];
        char name[WM_PLAN_NAME_BYTES];
        wm_name_config(&entry->config, name, sizeof name);
        wm_append(text, "%s", entry->operation);
        for (size_t j = 0; j < WM_COUNT(FIELDS); j++)
            wm_append(text, "%s%d", FIELDS[j].label, *(const i32 *)((const char *)entry + FIELDS[j].offset));
        wm_append(text, " %s\n", name);
    }
    wm_seal(text);
}

static bool covers(i32 tuned, i32 wanted) { return tuned >= wanted && tuned - wanted <= wanted / 4; }

const wm_config *wm_find_tuned_plan(const wm_tuning *tuning, const wm_problem *problem, const wm_device *device) {
    const wm_tuned_plan key = wm_tuning_key(problem, device), *nearest = NULL;
    for (size_t i = 0; i < tuning->count; i++) {
        const wm_tuned_plan *e = &tuning->entries[i];
        if (!strcmp(e->operation, key.operation) && e->n == key.n && e->k == key.k && e->groups == key.groups &&
            e->sms == key.sms && covers(e->group_rows, key.group_rows) &&
            (!nearest || e->group_rows < nearest->group_rows))
            nearest = e;
    }
    return nearest ? &nearest->config : NULL;
}
