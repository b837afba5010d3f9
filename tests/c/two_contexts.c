/* Every call on a real GPU, in two contexts by turns, and in a third once those are gone. It exits with work queued. */
#include <dlfcn.h>

#include "check.h"
#include "client.h"
#include "driver/api.h"
#include "driver/driver.h"
#include "driver/stopwatch.h"

#define MUST(call) CHECK(!(call), "%s", wm_last_error())

typedef struct {
    CUcontext context;
    void *memory;
} tenant;

static _Alignas(16) char host[CLIENT_BYTES];
static CUresult (*create)(CUcontext *, unsigned, CUdevice), (*destroy)(CUcontext);

static tenant move_in(void) {
    tenant t;
    client_fill(host);
    MUST(create(&t.context, 0, 0));
    MUST(wm_driver_allocate(CLIENT_BYTES, &t.memory) || wm_driver_copy(t.memory, host, CLIENT_BYTES));
    MUST(wm_cuda.cuCtxPopCurrent(&t.context));
    return t;
}

static void call_as(tenant t, int number) {
    MUST(wm_cuda.cuCtxPushCurrent(t.context));
    MUST(client_call(number, t.memory, WM_CUDA, 0));
    if (number == CLIENT_CALLS - 1) {
        MUST(wm_driver_copy(host, t.memory, CLIENT_BYTES));
        client_check(host);
    }
    MUST(wm_cuda.cuCtxPopCurrent(&t.context));
}

int main(void) {
    int devices;
    MUST(wm_driver_count_devices(&devices));
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    *(void **)&create = dlsym(driver, "cuCtxCreate_v2");
    *(void **)&destroy = dlsym(driver, "cuCtxDestroy_v2");
    const tenant both[] = {move_in(), move_in()};
    for (int i = 0; i < 2 * CLIENT_CALLS; i++)
        call_as(both[i % 2], i / 2);
    MUST(destroy(both[0].context) || destroy(both[1].context));
    const tenant third = move_in();
    for (int i = 0; i < 2 * CLIENT_CALLS - 1; i++)
        call_as(third, i % CLIENT_CALLS);
    puts("right in three contexts");
    return 0;
}
