/* A bundle: a folder of cubins, and the manifest that lists them. docs/deployment.md gives the format. */
#pragma once
#include "base/hash.h"
#include "base/text.h"
#include "jit/compiler.h"

#define WM_MANIFEST_NAME "manifest.txt"
#define WM_CUBIN_SUFFIX ".cubin"

typedef struct {
    char text[64];
} wm_kernel_name;

typedef struct {
    wm_kernel_name name;
    wm_digest digest; /* of the cubin */
} wm_listed_kernel;

typedef struct {
    wm_digest sources; /* the wm_kernel_files_digest of the library that wrote it */
    int arch, cuda_major;
    bool has_every_candidate;
    wm_text shapes;            /* what it was made from, so that a later version can make it again */
    wm_listed_kernel *kernels; /* in order of name */
    size_t count;
} wm_manifest;

/* Failures name the folder. Call wm_free_manifest afterwards, whether this succeeds or not. */
wm_status wm_read_manifest(const char *folder, wm_manifest *manifest);
void wm_free_manifest(wm_manifest *manifest);

/* Sorts the kernels, and replaces the folder's manifest in one step. */
wm_status wm_write_manifest(const char *folder, wm_manifest *manifest);

/* WM_UNSUPPORTED if its kernels were made from other sources than this library's. */
wm_status wm_check_manifest_sources(const char *folder, const wm_manifest *manifest);

/* NULL if it is not listed. */
const wm_listed_kernel *wm_find_listed(const wm_manifest *manifest, const wm_kernel_name *name);

/* Reads a cubin and checks its digest. On success the caller frees binary->storage. */
wm_status wm_read_listed(const char *folder, const wm_listed_kernel *kernel, wm_binary *binary);
