/* The client, built against the first release's header, runs on today's shared library. */
#include "check.h"
#include "client.h"
#include "mock/mock.h"

int main(void) {
    static _Alignas(16) char memory[CLIENT_BYTES];
    mock_install();
    CHECK(wm_version() >= WM_VERSION_MAJOR * 10000 + WM_VERSION_MINOR * 100, "the version is %u", wm_version());
    client_fill(memory);
    for (int i = 0; i < CLIENT_CALLS; i++)
        CHECK(!client_call(i, memory, WM_CPU, 0) && !client_inspect(i, "sm_90a"), "call %d: %s", i, wm_last_error());
    client_check(memory);

    int64_t kernels = 0;
    const wm_prepare_args shapes = {sizeof shapes, .shapes = "gemm --m 1 --n 64 --k 64", "sm_80"};
    CHECK(wm_prepare(&shapes, &kernels) == WM_OK && kernels == 1, "%s", wm_last_error());
    CHECK(wm_add_bundle("/no/bundle") == WM_IO_ERROR && !wm_take_warning(NULL, 0), "%s", wm_last_error());
    return 0;
}
