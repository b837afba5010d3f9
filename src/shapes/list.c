#include "shapes/list.h"

#include <stdlib.h>
#include <string.h>

#include "shapes/needs.h"

enum { MOST_WORDS = 64 };

wm_status wm_parse_shape(char *line, wm_shape *shape) {
    char *all[MOST_WORDS] = {NULL};
    wm_words words = {all + 1, all};
    while (line && words.end < all + MOST_WORDS)
        *words.end++ = strsep(&line, " ");
    if (line)
        return WM_INVALID("it has more than %d words", MOST_WORDS);
    wm_open_shape(shape);
    while (words.next < words.end) {
        char **const word = words.next;
        WM_TRY(wm_read_shape_flag(&words, shape));
        if (words.next == word)
            return WM_INVALID("\"%s\" is not a flag of a problem", *word);
    }
    return wm_close_shape(all[0], shape);
}

static wm_status check_line(char *line) {
    wm_shape shape;
    wm_device any;
    wm_needs needs;
    WM_TRY(wm_parse_shape(line, &shape));
    WM_TRY(wm_device_preset("sm_90a", &any));
    for (size_t i = 0; i == 0 || i < shape.m_count; i++)
        WM_TRY(wm_needs_of_shape(&shape, shape.m_count ? shape.ms[i] : 1, &any, &needs));
    return WM_OK;
}

static bool has_line(const wm_text *list, const char *line) {
    for (const char *at = list->data; at && *at; at += strcspn(at, "\n") + 1)
        if (wm_skip(&at, line) && *at == '\n')
            return true;
    return false;
}

/* `text` is cut up. A list that a person wrote gets line numbers in its messages. */
static wm_status read_lines(char *text, bool is_written, wm_text *list) {
    wm_lines lines = {text, 0};
    for (char *line; (line = wm_next_line(&lines));) {
        if (has_line(list, line))
            continue;
        const size_t start = list->length;
        wm_append(list, "%s\n", line);
        if (list->failed)
            return WM_NO_MEMORY();
        const wm_status status = check_line(line);
        if (status != WM_OK && is_written)
            return WM_FAIL(status, "line %d: %s", lines.number, wm_last_error());
        if (status != WM_OK)
            return WM_FAIL(status, "the layer \"%.*s\": %s", (int)(list->length - start - 1), list->data + start,
                           wm_last_error());
    }
    return list->data ? WM_OK : WM_INVALID("it holds no shape");
}

wm_status wm_read_shapes(const char *text, const wm_deployment *deployment, wm_text *list) {
    wm_skip(&text, WM_BYTE_ORDER_MARK);
    const bool is_model = text[strspn(text, " \t\r\n")] == '{';
    if (!is_model && (deployment->tensor_parallel > 1 || deployment->expert_parallel > 1 || deployment->uses_fp8))
        return WM_INVALID("it is a list of shapes: tp, ep and fp8 apply only to a model's config.json");
    wm_text raw = {0};
    wm_status status = WM_OK;
    if (is_model)
        status = wm_list_layers(text, deployment, &raw);
    else
        wm_append(&raw, "%s", text);
    if (status == WM_OK)
        status = raw.failed ? WM_NO_MEMORY() : read_lines(raw.data, !is_model, list);
    free(raw.data);
    return status;
}
