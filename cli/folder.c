#include "folder.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "base/files.h"

bool is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

wm_status check_out_folder(const char *path, bool may_hold_files) {
    if (!path || !*path)
        return WM_INVALID("--out is missing: it names the folder to write");
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT ? WM_OK : WM_INVALID("--out is %s: %m", path);
    bool is_empty = true;
    for (const struct dirent *entry; is_empty && (entry = readdir(folder));) // NOLINT(concurrency-mt-unsafe)
        is_empty = !strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..");
    closedir(folder);
    return is_empty || may_hold_files
               ? WM_OK
               : WM_INVALID("--out is %s: it must be new or empty, unless --force is given", path);
}

wm_status save_shared(const char *folder, const char *name, const char *suffix, const void *data, size_t bytes) {
    char path[WM_PATH_BYTES];
    if (wm_join_path(path, folder, name, suffix))
        wm_make_folders_above(path, 0777);
    return wm_save_in(folder, name, suffix, data, bytes);
}
