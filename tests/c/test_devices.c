/* Every call on two unlike devices of the stand-in driver. Without an argument, also with each of the driver's calls
 * failing in turn. */
#include <cuda.h>
#include <stdbool.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "client.h"
#include "mock/mock.h"

enum { NOTHING_FAILED = 3 };
static _Alignas(16) char memory[CLIENT_BYTES];

/* The caller's own context is that of one of the two devices, and must be current again after each call. */
static void enter_own_context(void) {
    CUcontext context;
    CHECK(!cuDevicePrimaryCtxRetain(&context, MOCK_AMPERE) && !cuCtxPushCurrent(context), "it has no context");
}

static void call_or_fail_once(int number, int device) {
    const int launches = mock.launches[device], others = mock.launches[!device];
    const bool had_failed = mock.failed;
    const wm_status status = client_call(number, memory, WM_CUDA, device);
    if (mock.failed && !had_failed) {
        CHECK(status == WM_DRIVER_ERROR || status == WM_NO_DEVICE || status == WM_COMPILE_FAILED,
              "call %d has status %d after %s failed", number, status, mock.failed);
        CHECK(strstr(wm_last_error(), "an injected error"), "%s failed, and it says: %s", mock.failed, wm_last_error());
        /* Kernels are loaded before any that writes a result is launched. */
        const bool was_loading = !strncmp(mock.failed, "nvrtc", 5) || !strncmp(mock.failed, "cuLibrary", 9);
        CHECK(!was_loading || mock.launches[device] - launches <= (number == CLIENT_UPLOADS),
              "call %d had launched when %s failed", number, mock.failed);
        CHECK(!client_call(number, memory, WM_CUDA, device), "after %s failed: %s", mock.failed, wm_last_error());
    } else {
        CHECK(status == WM_OK, "call %d: %s", number, wm_last_error());
    }
    CHECK(mock.launches[device] > launches && mock.launches[!device] == others, "call %d on %d", number, device);
    CHECK(mock_context_depth() == 1, "call %d leaves %d contexts", number, mock_context_depth());
}

static void call_all(void) {
    for (int number = 0; number < CLIENT_CALLS; number++)
        for (int device = 0; device < MOCK_DEVICES; device++)
            call_or_fail_once(number, device);
}

/* A budget of every SM is no budget. */
static void check_that_a_budget_stops_early_launches(void) {
    for (int number = 0; number < CLIENT_CALLS; number++)
        for (int budget = MOCK_HOPPER_SMS - 1; budget <= MOCK_HOPPER_SMS; budget++) {
            mock.early_launches = 0;
            CHECK(!client_call_within(budget, number, memory, MOCK_HOPPER), "call %d: %s", number, wm_last_error());
            CHECK((mock.early_launches > 0) == (budget == MOCK_HOPPER_SMS), "call %d within %d SMs", number, budget);
        }
}

static bool survives_failure_of(int driver_call) {
    const pid_t child = fork();
    if (child == 0) {
        mock.calls_to_failure = driver_call;
        call_all();
        _Exit(mock.failed ? 0 : NOTHING_FAILED);
    }
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(WIFEXITED(status) && (!WEXITSTATUS(status) || WEXITSTATUS(status) == NOTHING_FAILED), "at %d", driver_call);
    return !WEXITSTATUS(status);
}

int main(int count, char **words) {
    (void)words;
    mock_install();
    enter_own_context();
    int failures = 0;
    while (count == 1 && survives_failure_of(failures + 1))
        failures++;
    CHECK(count > 1 || failures > 300, "only %d calls could fail", failures);

    call_all();
    check_that_a_budget_stops_early_launches();
    const int libraries = mock.libraries, compilations = mock.compilations;
    call_all();
    CHECK(mock.libraries == libraries && mock.compilations == compilations, "kernels were not kept");
    CHECK(client_call(0, memory, WM_CUDA, MOCK_DEVICES) == WM_NO_DEVICE, "%s", wm_last_error());
    printf("%d kernels ran, and %d were compiled\n", libraries, compilations);
    return 0;
}
