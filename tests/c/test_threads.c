/* Many threads make every call at once from a cold start: on the CPU, and on both devices of the stand-in driver. */
#include <pthread.h>
#include <string.h>

#include "check.h"
#include "client.h"
#include "mock/mock.h"

enum { THREADS = 12 };
static pthread_barrier_t start;

static void *work(void *memory) {
    static atomic_int started;
    const int thread = started++;
    const wm_prepare_args shapes = {sizeof shapes, .shapes = "fp8-gemm --m 1,70,900 --n 64 --k 512", NULL, thread % 2};
    char folder[32];
    snprintf(folder, sizeof folder, "/no/bundle/%d/", thread);
    client_fill(memory);
    pthread_barrier_wait(&start);
    CHECK(wm_add_bundle(folder) == WM_IO_ERROR, "%s", wm_last_error());
    for (int i = 0; i < 3 * CLIENT_CALLS; i++) {
        const int number = (i + thread / 2) % CLIENT_CALLS;
        CHECK(!client_call(number, memory, WM_CUDA, thread % 2) && !client_inspect(number, "sm_80"), "%s",
              wm_last_error());
        wm_take_warning(NULL, 0);
    }
    CHECK(wm_prepare(&shapes, NULL) == WM_OK, "%s", wm_last_error());
    wm_add_bundle(folder);
    for (int number = 0; number < CLIENT_CALLS; number++)
        CHECK(!client_call(number, memory, WM_CPU, 0), "%s", wm_last_error());
    client_check(memory);
    CHECK(strstr(wm_last_error(), folder), "thread %d has another's message: %s", thread, wm_last_error());
    return NULL;
}

int main(void) {
    static _Alignas(16) char memory[THREADS][CLIENT_BYTES];
    pthread_t threads[THREADS];
    mock_install();
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, work, memory[i]), "thread %d did not start", i);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    CHECK(mock.launches[MOCK_HOPPER] && mock.launches[MOCK_AMPERE], "a device was idle");
    return 0;
}
