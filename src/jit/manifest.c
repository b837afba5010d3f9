#include "jit/manifest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/device.h"
#include "base/error.h"
#include "base/files.h"
#include "base/sealed.h"
#include "jit/source.h"

#define TITLE "warpmill-bundle"
#define HEX_DIGITS "0123456789abcdef"
enum { FORMAT = 1 };

static int by_name(const void *left, const void *right) {
    return strcmp(((const wm_kernel_name *)left)->text, ((const wm_kernel_name *)right)->text);
}

/* Reads from `fewest` to `most` of the allowed characters. `word` has room for them, and is all zero. */
static bool read_word(const char **at, const char *allowed, size_t fewest, size_t most, char *word) {
    const size_t length = strspn(*at, allowed);
    if (length < fewest || length > most)
        return false;
    memcpy(word, *at, length);
    *at += length;
    return true;
}

static bool read_digest(const char **at, wm_digest *digest) {
    return read_word(at, HEX_DIGITS, WM_DIGEST_DIGITS, WM_DIGEST_DIGITS, digest->hex);
}

static bool read_int(const char **at, int *value) {
    int64_t wide = 0;
    const bool is_read = wm_read_number(at, 999, &wide);
    *value = (int)wide;
    return is_read;
}

/* A name becomes part of a path, so it may hold neither dots nor slashes. */
static bool read_kernel(const char **at, wm_manifest *m) {
    wm_listed_kernel *kernel = &m->kernels[m->count++];
    const int earlier_arch = m->arch;
    return read_word(at, HEX_DIGITS "ghijklmnopqrstuvwxyz_", 1, sizeof kernel->name.text - 1, kernel->name.text) &&
           wm_skip(at, " " WM_KERNEL_SYMBOL " sm_") && read_int(at, &m->arch) && wm_skip(at, wm_arch_suffix(m->arch)) &&
           (m->count == 1 || m->arch == earlier_arch) && wm_skip(at, " ") && read_digest(at, &kernel->digest);
}

static bool read_line(const char *at, wm_manifest *m) {
    if (wm_skip(&at, "shape ")) {
        wm_append(&m->shapes, "%s\n", at);
        return true;
    }
    if (wm_skip(&at, "plans ")) {
        m->has_every_candidate = !strcmp(at, "all");
        return m->has_every_candidate || !strcmp(at, "chosen");
    }
    const bool is_read = wm_skip(&at, "sources ") ? read_digest(&at, &m->sources)
                         : wm_skip(&at, "cuda ")  ? read_int(&at, &m->cuda_major)
                                                  : wm_skip(&at, "kernel ") && read_kernel(&at, m);
    return is_read && !*at;
}

static wm_status read_body(char *body, wm_manifest *m) {
    if (!(m->kernels = calloc(wm_count_lines(body) + 1, sizeof *m->kernels)))
        return WM_NO_MEMORY();
    wm_lines lines = {body, 0};
    wm_next_line(&lines);
    for (const char *line; (line = wm_next_line(&lines));)
        if (!read_line(line, m))
            return WM_INVALID("the line \"%s\" is not part of format %d", line, FORMAT);
    if (m->shapes.failed)
        return WM_NO_MEMORY();
    if (!*m->sources.hex || !m->cuda_major || !m->shapes.data || !m->count)
        return WM_INVALID("it needs lines for sources, cuda, a shape and a kernel");
    qsort(m->kernels, m->count, sizeof *m->kernels, by_name);
    return WM_OK;
}

wm_status wm_read_manifest(const char *folder, wm_manifest *manifest) {
    char path[WM_PATH_BYTES];
    size_t bytes = 0;
    *manifest = (wm_manifest){.count = 0};
    char *text = wm_join_path(path, folder, WM_MANIFEST_NAME, "") ? wm_read_file(path, &bytes) : NULL;
    if (!text)
        return WM_FAIL(WM_IO_ERROR, "cannot read %s: %m", path);
    wm_text body = {0};
    wm_status status = wm_unseal(text, bytes, TITLE, FORMAT, &body);
    if (status == WM_OK)
        status = read_body(body.data, manifest);
    if (status != WM_OK)
        wm_set_error("cannot use %s: %s", path, wm_last_error());
    free(body.data);
    free(text);
    return status;
}

void wm_free_manifest(wm_manifest *manifest) {
    free(manifest->shapes.data);
    free(manifest->kernels);
}

wm_status wm_write_manifest(const char *folder, wm_manifest *manifest) {
    wm_text text = {0};
    wm_append(&text, TITLE " %d\nsources %s\ncuda %d\nplans %s\n", FORMAT, manifest->sources.hex, manifest->cuda_major,
              manifest->has_every_candidate ? "all" : "chosen");
    for (const char *line = manifest->shapes.data; *line; line += strcspn(line, "\n") + 1)
        wm_append(&text, "shape %.*s\n", (int)strcspn(line, "\n"), line);
    qsort(manifest->kernels, manifest->count, sizeof *manifest->kernels, by_name);
    for (const wm_listed_kernel *k = manifest->kernels; k < manifest->kernels + manifest->count; k++)
        wm_append(&text, "kernel %s " WM_KERNEL_SYMBOL " sm_%d%s %s\n", k->name.text, manifest->arch,
                  wm_arch_suffix(manifest->arch), k->digest.hex);
    wm_seal(&text);
    const wm_status status =
        text.failed ? WM_NO_MEMORY() : wm_save_in(folder, WM_MANIFEST_NAME, "", text.data, text.length);
    free(text.data);
    return status;
}

wm_status wm_check_manifest_sources(const char *folder, const wm_manifest *manifest) {
    if (!strcmp(manifest->sources.hex, wm_kernel_files_digest))
        return WM_OK;
    return WM_FAIL(WM_UNSUPPORTED,
                   "the bundle %s holds the kernels of another version: `warpmill bundle %s --out NEW` makes it again "
                   "for this one",
                   folder, folder);
}

const wm_listed_kernel *wm_find_listed(const wm_manifest *manifest, const wm_kernel_name *name) {
    return bsearch(name, manifest->kernels, manifest->count, sizeof *manifest->kernels, by_name);
}

wm_status wm_read_listed(const char *folder, const wm_listed_kernel *kernel, wm_binary *binary) {
    char path[WM_PATH_BYTES];
    size_t bytes = 0;
    char *cubin = wm_join_path(path, folder, kernel->name.text, WM_CUBIN_SUFFIX) ? wm_read_file(path, &bytes) : NULL;
    if (!cubin)
        return WM_FAIL(WM_IO_ERROR, "cannot read %s: %m", path);
    if (strcmp(wm_sha256(cubin, bytes).hex, kernel->digest.hex) != 0) {
        free(cubin);
        return WM_FAIL(WM_IO_ERROR, "%s does not match the SHA-256 in its manifest", path);
    }
    *binary = (wm_binary){cubin, cubin, "", bytes};
    return WM_OK;
}
