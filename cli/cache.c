/* `warpmill cache`. */
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "jit/cache.h"
#include "request.h"

typedef enum { COUNT, VERIFY, CLEAR } cache_action;

typedef struct {
    char folder[WM_PATH_BYTES];
    size_t kernels, bytes, damaged;
} cache_survey;

static wm_status visit_file(int folder, const char *name, cache_action action, cache_survey *survey) {
    /* Only the cache's own files: a key, the suffix, and more if a writer was killed part way. */
    const char *rest = name + strspn(name, "0123456789abcdef");
    struct stat facts;
    if (rest - name != WM_DIGEST_DIGITS || !wm_skip(&rest, WM_CACHE_SUFFIX) || fstatat(folder, name, &facts, 0) != 0)
        return WM_OK;
    survey->kernels += !*rest;
    survey->bytes += (size_t)facts.st_size;
    if (action == CLEAR && unlinkat(folder, name, 0) != 0 && errno != ENOENT)
        return WM_FAIL(WM_IO_ERROR, "cannot remove %s/%s: %m", survey->folder, name);
    if (action == VERIFY && !*rest) {
        wm_digest key = {{0}};
        wm_binary binary = {0};
        memcpy(key.hex, name, WM_DIGEST_DIGITS);
        if (!wm_cache_read(key.hex, &binary)) {
            printf("damaged: %s\n", name);
            survey->damaged++;
        }
        free(binary.storage);
    }
    return WM_OK;
}

static wm_status survey_cache(cache_action action, cache_survey *survey) {
    *survey = (cache_survey){.kernels = 0};
    if (!wm_cache_folder(survey->folder))
        return WM_FAIL(WM_IO_ERROR, "there is no cache folder: set WARPMILL_CACHE_DIR, XDG_CACHE_HOME or HOME");
    DIR *folder = opendir(survey->folder);
    if (!folder)
        return errno == ENOENT ? WM_OK : WM_FAIL(WM_IO_ERROR, "cannot read %s: %m", survey->folder);
    const int descriptor = dirfd(folder);
    wm_status status = descriptor < 0 ? WM_FAIL(WM_IO_ERROR, "cannot read %s: %m", survey->folder) : WM_OK;
    for (const struct dirent *entry; status == WM_OK && (entry = readdir(folder));) // NOLINT(concurrency-mt-unsafe)
        status = visit_file(descriptor, entry->d_name, action, survey);
    closedir(folder);
    return status;
}

static void print_survey(const char *prefix, const cache_survey *survey) {
    printf("%s%zu kernels, %.1f MB, in %s\n", prefix, survey->kernels, (double)survey->bytes / 1e6, survey->folder);
}

wm_status run_cache(const request *r) {
    const char *word = r->operand ? r->operand : "info";
    const cache_action action = !strcmp(word, "verify") ? VERIFY : !strcmp(word, "clear") ? CLEAR : COUNT;
    if (action == COUNT && strcmp(word, "info") != 0)
        return WM_INVALID("the action is \"%s\": it must be info, verify or clear", word);
    cache_survey survey;
    WM_TRY(survey_cache(action, &survey));
    print_survey(action == CLEAR ? "removed " : "", &survey);
    if (survey.damaged)
        return WM_FAIL(WM_IO_ERROR, "%zu damaged; each will be compiled again when it is needed", survey.damaged);
    return WM_OK;
}

void print_cache(void) {
    cache_survey survey;
    if (survey_cache(COUNT, &survey) == WM_OK)
        print_survey("cache     ", &survey);
    else
        printf("cache     none: %s\n", wm_last_error());
}
