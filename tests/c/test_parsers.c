/* Fuzzes every parser with seeded changes to good input. What one accepts is then used: a problem is planned, and
 * launched on the stand-in driver. The arguments are a scratch folder and the number of rounds. */
#include <string.h>

#include "base/error.h"
#include "base/files.h"
#include "base/sealed.h"
#include "check.h"
#include "exec/gpu.h"
#include "jit/cache.h"
#include "jit/manifest.h"
#include "mock/mock.h"
#include "shapes/describe.h"
#include "shapes/list.h"

#define DIGEST "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
#define PICK(list) (list)[random_below((int)WM_COUNT(list))]
enum { LONGEST = 2048 };

static const char *folder;

static const char *const NUMBERS[] = {
    "0",          "1",          "2",          "3",          "7",          "8",
    "16",         "63",         "64",         "127",        "128",        "129",
    "256",        "4096",       "65536",      "1000003",    "16777216",   "536870912",
    "1073741824", "2147418112", "2147418113", "2147483647", "4294967296", "99999999999999999999"};
static const char *const PIECES[] = {"",
                                     " ",
                                     "\n",
                                     "\r",
                                     "\t",
                                     "#",
                                     ",",
                                     "=",
                                     "-",
                                     "\"",
                                     "\\",
                                     "{",
                                     "}",
                                     "[",
                                     ":",
                                     "null",
                                     "1e9",
                                     "\xEF\xBB\xBF",
                                     "\xC2",
                                     "%s%n",
                                     "../",
                                     " --bias",
                                     " --sms 1",
                                     " --a-type fp16",
                                     " --a-type tf32",
                                     " --a-type fp64",
                                     " --order tn",
                                     " --schedule stream-k",
                                     " --schedule split-k",
                                     " --batch-invariant",
                                     " --split-k-mode parallel",
                                     ",pair=2",
                                     ",stream=1"};

static void splice(char *text, size_t at, size_t removed, const char *added) {
    char result[LONGEST];
    snprintf(result, sizeof result, "%.*s%s%s", (int)at, text, added, text + at + removed);
    memcpy(text, result, strlen(result) + 1);
}

/* Most changes are to numbers, which keep the text well-formed and reach what lies behind the parser. */
static void mutate(char *text) {
    const size_t length = strlen(text), at = (size_t)random_below((int)length + 1);
    const int kind = random_below(10);
    const char byte[] = {(char)(1 + random_below(255)), 0};
    const char *number = strpbrk(text + at, "0123456789");
    if (kind < 7 && number)
        splice(text, (size_t)(number - text), strspn(number, "0123456789"), PICK(NUMBERS));
    else if (kind < 9)
        splice(text, kind == 8 ? at : length, 0, PICK(PIECES));
    else
        splice(text, at, (size_t)random_below((int)(length - at) + 1), byte);
}

static void launch(const wm_shape *shape, const char *plan) {
    wm_options options = shape->options;
    options.plan = plan;
    for (int device = 0; device < MOCK_DEVICES; device++) {
        const wm_operands x = wm_describe_operands(shape, shape->m_count ? shape->ms[0] : 1, WM_CUDA, device);
        wm_call call;
        wm_status status = wm_lower_shape(shape, &x, &options, (wm_aim){.purpose = TO_PLAN}, &call);
        if (status == WM_OK)
            status = wm_run_call(&call, NULL);
        CHECK(status == WM_OK || (plan && status <= WM_UNSUPPORTED), "%s", wm_last_error());
    }
}

static bool try_shapes(char *text) {
    wm_text list = {0};
    wm_shape shape;
    const bool is_read =
        wm_read_shapes(text, &(wm_deployment){.tensor_parallel = *text == '{' ? 2 : 1}, &list) == WM_OK;
    if (is_read) {
        CHECK(wm_parse_shape(wm_next_line(&(wm_lines){list.data, 0}), &shape) == WM_OK, "%s", wm_last_error());
        launch(&shape, NULL);
    }
    free(list.data);
    return is_read;
}

static bool try_plan(char *text) {
    static const char *const LINES[] = {"fp8-gemm --m 300 --n 392 --k 1152", "gemm --m 9 --n 4000 --k 8192",
                                        "segment-gemm --m 40 --n 16 --k 64 --groups 8",
                                        "conv2d-wgrad --batch 3 --channels 8 --size 15 --k 64 --filter 3"};
    wm_config config;
    for (size_t i = 0; i < WM_COUNT(LINES); i++) {
        char line[LONGEST];
        wm_shape shape;
        snprintf(line, sizeof line, "%s", LINES[i]);
        CHECK(wm_parse_shape(line, &shape) == WM_OK, "%s", wm_last_error());
        launch(&shape, text);
    }
    return wm_parse_config(text, &config) == WM_OK;
}

/* Nearly always with the right checksum, so that the rest is read. */
static wm_text sealed(const char *text) {
    wm_text file = {0};
    wm_append(&file, "%s", text);
    if (random_below(20))
        wm_seal(&file);
    return file;
}

static bool try_tuning(char *text) {
    wm_target target = {.tuning = {0}};
    wm_text file = sealed(text);
    wm_call call;
    wm_plan plan;
    wm_shape shape;
    char line[] = "fp8-gemm --n 4096 --k 7168";
    CHECK(!wm_device_preset("sm_90a", &target.device) && !wm_parse_shape(line, &shape) &&
              !wm_lower_for_gpu(&shape, 100, wm_aim_to_plan("sm_90a"), &call),
          "%s", wm_last_error());
    const bool is_read = wm_parse_tuning(file.data, file.length, &target.device, &target.tuning) == WM_OK;
    CHECK(wm_plan_step(&call, call.steps, &target, &plan) == WM_OK, "%s", wm_last_error());
    CHECK(plan.workers > 0 && plan.shared_bytes <= target.device.shared_bytes, "the plan cannot run");
    free(target.tuning.entries);
    free(file.data);
    return is_read;
}

static bool try_manifest(char *text) {
    wm_manifest manifest;
    wm_text file = sealed(text);
    CHECK(wm_save_in(folder, WM_MANIFEST_NAME, "", file.data, file.length) == WM_OK, "%s", wm_last_error());
    const bool is_read = wm_read_manifest(folder, &manifest) == WM_OK;
    for (size_t i = 0; is_read && i < manifest.count; i++)
        CHECK(!strpbrk(manifest.kernels[i].name.text, "./"), "a name leaves the folder");
    wm_free_manifest(&manifest);
    free(file.data);
    return is_read;
}

static bool try_cache_entry(char *text) {
    wm_text file = {0};
    wm_binary binary = {0};
    wm_append(&file, "warpmill-kernel 1\n%s\n%s", wm_sha256(text, strlen(text)).hex, text);
    CHECK(wm_save_in(folder, DIGEST, WM_CACHE_SUFFIX, file.data, file.length) == WM_OK, "%s", wm_last_error());
    const bool is_read = wm_cache_read(DIGEST, &binary);
    CHECK(!is_read || binary.cubin_bytes + strlen(binary.log) < strlen(text), "the cubin passes the end");
    free(binary.storage);
    free(file.data);
    return is_read;
}

static const struct {
    bool (*attempt)(char *text);
    const char *text;
} SAMPLES[] = {
    {try_shapes, "fp8-gemm --m 16,300 --n 4096 --k 7168 --sms 100"},
    {try_shapes, "fp8-contiguous --m 4096 --n 512 --k 256 --groups 32"},
    {try_shapes, "fp8-masked --m 1024 --n 512 --k 256 --groups 32 --expected-m 20"},
    {try_shapes, "gemm --m 256 --n 256 --k 65536 --groups 1"},
    {try_shapes, "segment-gemm --m 128 --n 16 --k 4096 --groups 64 --expected-m 2"},
    {try_shapes, "k-grouped-gemm --m 128 --n 256 --k 4096 --groups 8"},
    {try_shapes, "grouped-gemm --m 128 --n 256 --k 512 --groups 8"},
    {try_shapes, "hc-prenorm --m 137 --n 24 --k 7168 --groups 16"},
    {try_shapes,
     "conv2d-fprop --batch 8 --channels 64 --size 56,40 --k 64 --filter 3,1 --stride 1 --padding 1 --dilation 1"},
    {try_shapes,
     "conv2d-dgrad --batch 8 --channels 3 --size 56,40 --k 64 --filter 7,3 --stride 2 --padding 3 --dilation 1"},
    {try_shapes, "conv2d-wgrad --batch 8 --channels 8 --size 56 --k 64 --filter 3 --stride 2,1 --padding 1 "
                 "--split-k-mode parallel --split-k-slices 4"},
    {try_shapes, "moe --m 256 --n 768 --k 2048 --groups 128\nmoe-masked --m 64 --n 768 --k 2048 --groups 8\n"
                 "mqa-logits --m 2 --n 64 --k 128 --paged"},
    {try_shapes,
     "{\"a\": [1.5e3, {\"b\": \"\\\"\"}, null], \"text_config\": {\"hidden_size\": 512, \"num_attention_heads\": 8, "
     "\"kv_lora_rank\": 64, \"qk_nope_head_dim\": 32, \"v_head_dim\": 32, \"num_experts\": 8, \"n_shared_experts\": 1, "
     "\"moe_intermediate_size\": 256, \"hc_mult\": 4, \"index_n_heads\": 8, \"index_head_dim\": 64}}"},
    {try_shapes,
     "linear --m 4 --n 768 --k 2048 --b-format uint4/1x64/fp16 --bias\n"
     "moe --m 8 --n 96 --k 64 --groups 8 --all-experts 16 --b-format mxfp4 --logits bf16 --expert-groups 4,2"},
    {try_shapes,
     "{\"hidden_size\": 512, \"num_attention_heads\": 8, \"num_experts\": 8, \"intermediate_size\": 256, "
     "\"moe_k\": 2, \"n_group\": 4, \"quantization_config\": {\"quant_method\": \"gptq\", \"group_size\": -1, "
     "\"dynamic\": {\"-:.*self_attn\": {}, \"x\": {\"group_size\": 64}}, \"ignore\": [\"lm_head\"]}}"},
    {try_plan, "tall:128x128,split=2,pair=0,room=1,resident=1,stages=4"},
    {try_plan, "skinny:16x64,split=2,stages=4"},
    {try_plan, "broad:128x256,split=1,stream=2,staging=1"},
    {try_plan, "portable:64x128,stages=3,stream=1,warps=4,rows=32"},
    {try_plan, "shrink:16x16,split=2,warps=4,rows=16,depth=32"},
    {try_plan, "expand:16x256,warps=8"},
    {try_plan, "stem,warps=4,rows=8"},
    {try_tuning,
     "warpmill-tuning 2\ncard sm_90 sms=132 H100 SXM\n"
     "gemm a=e4m3/1x128/fp32 b=e4m3/128x128/fp32 d=bf16 order=kk rows=100 n=4096 k=7168 groups=1 sms=132 bias "
     "tall:64x48\n"
     "fp8-gemm rows=100 n=4096 k=7168 groups=1 sms=132 tall:128x96,split=2,pair=0,room=1,resident=1,stages=5\n"},
    {try_manifest, "warpmill-bundle 1\nsources " DIGEST "\ncuda 13\nplans all\nshape gemm --n 8 --k 8\n"
                   "kernel tall_64x64_ab warpmill_kernel sm_90a " DIGEST "\n"},
    {try_cache_entry, DIGEST "\n0000000000000005\ncubinlog"},
};

int main(int count, char **words) {
    CHECK(count == 3, "usage: test_parsers FOLDER ROUNDS");
    folder = words[1];
    mock_install();
    setenv("WARPMILL_CACHE_DIR", folder, 1); // NOLINT(concurrency-mt-unsafe): no other thread is running
    const long rounds = strtol(words[2], NULL, 10);
    for (size_t i = 0; i < WM_COUNT(SAMPLES); i++) {
        long accepted = 0;
        for (long round = 0; round < rounds; round++) {
            char text[LONGEST];
            snprintf(text, sizeof text, "%s", SAMPLES[i].text);
            for (int changes = round ? 1 + random_below(4) : 0; changes > 0; changes--)
                mutate(text);
            CHECK(wm_save_in(folder, "last_input", "", text, strlen(text)) == WM_OK, "%s", wm_last_error());
            accepted += SAMPLES[i].attempt(text);
        }
        CHECK(accepted > 0 && accepted < rounds, "%ld changes of \"%s\" are accepted", accepted, SAMPLES[i].text);
    }
    return 0;
}
