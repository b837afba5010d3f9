/* For LD_PRELOAD. Numbers the operations on files under $FAULT_FOLDER, and makes that numbered $FAULT_STEP and all
 * later ones fail with $FAULT_ERRNO. With an errno of 0 it kills the process there, after half of a write. */
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REPLACES __attribute__((visibility("default")))
#define REAL(name) ((__typeof__(name) *)find(#name))

static void (*find(const char *name))(void) {
    void (*function)(void);
    *(void **)&function = dlsym(RTLD_NEXT, name);
    return function;
}

static const char *setting(const char *name) {
    const char *value = getenv(name); // NOLINT(concurrency-mt-unsafe): nothing changes it
    return value ? value : "0";
}

static bool is_due(const char *path) {
    static atomic_long steps;
    const char *folder = setting("FAULT_FOLDER");
    return !strncmp(path, folder, strlen(folder)) && ++steps >= strtol(setting("FAULT_STEP"), NULL, 10);
}

static bool is_due_for(int file) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return readlink(link, path, sizeof path - 1) > 0 && is_due(path);
}

static int fail(void) {
    const int reason = (int)strtol(setting("FAULT_ERRNO"), NULL, 10);
    syscall(SYS_write, STDERR_FILENO, "[fault]", 7);
    if (!reason)
        raise(SIGKILL);
    errno = reason;
    return -1;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
REPLACES int mkdir(const char *path, unsigned mode) { return is_due(path) ? fail() : REAL(mkdir)(path, mode); }
REPLACES int mkostemp(char *path, int flags) { return is_due(path) ? fail() : REAL(mkostemp)(path, flags); }
REPLACES int rename(const char *from, const char *to) { return is_due(to) ? fail() : REAL(rename)(from, to); }
REPLACES int unlink(const char *path) { return is_due(path) ? fail() : REAL(unlink)(path); }
REPLACES ssize_t read(int file, void *to, size_t bytes) {
    return is_due_for(file) ? fail() : REAL(read)(file, to, bytes);
}

REPLACES ssize_t write(int file, const void *from, size_t bytes) {
    const bool fails = is_due_for(file);
    const ssize_t written = REAL(write)(file, from, fails ? bytes / 2 : bytes);
    return fails ? fail() : written;
}

REPLACES int close(int file) {
    const bool fails = is_due_for(file);
    const int result = REAL(close)(file);
    return fails ? fail() : result;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
