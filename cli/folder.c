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

wm_status check_out_folder(const request *r) {
    if (!r->out || !*r->out)
        return WM_INVALID("--out is missing: it names the folder to write");
    DIR *folder = opendir(r->out);
    if (!folder)
        return errno == ENOENT ? WM_OK : WM_INVALID("--out is %s: %m", r->out);
    bool is_empty = true;
    for (const struct dirent *entry; is_empty && (entry = readdir(folder));) // NOLINT(concurrency-mt-unsafe)
        is_empty = !strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..");
    closedir(folder);
    return is_empty || r->overwrites
               ? WM_OK
               : WM_INVALID("--out is %s: it must be new or empty, unless --force is given", r->out);
}

wm_status make_folder(const char *path) {
    char inside[WM_PATH_BYTES];
    if (wm_join_path(inside, path, "", ""))
        wm_make_folders_above(inside, 0777);
    return is_folder(path) ? WM_OK : WM_FAIL(WM_IO_ERROR, "cannot make the folder %s", path);
}
