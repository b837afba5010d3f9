/* The warpmill program. It exits with 0, with 2 if the command line or the problem is wrong, or else with 1. */
#include <stdio.h>
#include <string.h>

#include "request.h"

static const char USAGE[] =
    "usage: warpmill info                     devices, compiler, bundles, cache and tuning files\n"
    "       warpmill selftest                 check every family of kernels on this card, and print a report\n"
    "       warpmill plan OP PROBLEM [--all]  the chosen plan and its runners-up; needs no GPU\n"
    "       warpmill compile OP PROBLEM       fill the kernel cache; needs no GPU\n"
    "       warpmill bench OP PROBLEM         run on random data, check the result and time it\n"
    "       warpmill tune OP PROBLEM [--all]  time the candidates and save the fastest\n"
    "       warpmill emit OP PROBLEM --name NAME --out DIR [--torch]\n"
    "                                         write stand-alone source; needs no GPU\n"
    "       warpmill bundle INPUT --out DIR   compile all that INPUT can need into a folder; needs no GPU\n"
    "       warpmill verify DIR               check every file of a bundle\n"
    "       warpmill cache [info|verify|clear]\n"
    "\n"
    "OP       fp8-gemm, fp8-contiguous, fp8-offsets, fp8-masked,\n"
    "         gemm, segment-gemm, contiguous-gemm, masked-gemm, k-grouped-gemm, grouped-gemm, hc-prenorm,\n"
    "         conv2d-fprop, conv2d-dgrad, conv2d-wgrad, linear, moe, moe-masked or mqa-logits\n"
    "PROBLEM  --m M[,M...] --n N --k K   M and K count all groups; if masked, M is one's capacity\n"
    "         --groups G                 also gemm's batch, and hc-prenorm's splits\n"
    "         --expected-m ROWS          typical valid rows of a group\n"
    "         moe: M tokens, experts N wide, hidden size K, G experts  --top-k CHOICES\n"
    "              --gate halves|interleaved|none  --activation silu|gelu|gelu-tanh|relu2  --all-experts COUNT\n"
    "              --logits TYPE  --sigmoid  --renormalize  --ranking-bias TYPE  --expert-groups ALL,TOP\n"
    "              --training forward|backward\n"
    "         mqa-logits: M queries, N heads of depth K  --keys COUNT  --paged, with G sequences\n"
    "         or, for conv2d: --batch N[,N...] --channels C --size H[,W] --k K --filter R[,S]\n"
    "         --stride, --padding, --dilation DOWN[,ACROSS]  --split-k-mode serial|parallel  --split-k-slices COUNT\n"
    "         --a-type, --b-type, --d-type e4m3|e5m2|bf16|fp16|tf32|fp32|fp64|int8|int32\n"
    "         --index-type int32|int64\n"
    "         --order nn|nt|tn|tt        t if a [M, K], and then if b [K, N], is column-major\n"
    "         --activation relu|leaky-relu|gelu|silu|sigmoid|tanh|hardswish\n"
    "         --schedule data-parallel|split-k|stream-k\n"
    "         --b-format e4m3/tensor|e4m3/channel/fp32|e4m3/32x32/fp32|int8/channel/fp32|...\n"
    "                    or, for linear and moe: mxfp4|mxfp4-fp8|nvfp4|int4/1x32/bf16|uint4/1x128/fp16|...\n"
    "         --bias-type bf16|fp16|fp32  --precision fp8    for linear and moe\n"
    "         --b-scale-rows 128|1  --bias  --alpha  --accumulate\n"
    "         --sms COUNT  --no-pdl  --constant-weights  --batch-invariant  --power-of-two-scales\n"
    "INPUT    a file with an OP and a PROBLEM on each line, where no --m or --batch means every one;\n"
    "         or a model's config.json or folder; or a bundle, to make it again\n"
    "         --tp GPUS  --ep GPUS       how the model's layers, and its experts, are divided\n"
    "         --fp8                      its weights are quantised as they are loaded\n"
    "         --precision fp8            its MXFP4 layers multiply in FP8\n"
    "\n"
    "--arch sm_90a|...        plan, compile, emit, bundle: the target (default: GPU 0, or sm_90a if there is none)\n"
    "--plan NAME              plan, compile, bench, emit: use this plan\n"
    "--device cpu|cuda[:N]    selftest, bench, tune (default: GPU 0, or the CPU if there is none)\n"
    "--all                    plan, compile, tune, bundle: every candidate\n"
    "--dry-run                bundle: only list the shapes and count their kernels\n"
    "--force                  emit, bundle: overwrite what is in DIR\n";

static const command COMMANDS[] = {
    {"info", TAKES_NOTHING, "", run_info},
    {"selftest", TAKES_NOTHING, "--device", run_selftest},
    {"plan", TAKES_PROBLEM, "--arch --plan --all", run_plan},
    {"compile", TAKES_PROBLEM, "--arch --plan --all", run_compile},
    {"bench", TAKES_PROBLEM, "--plan --device", run_bench},
    {"tune", TAKES_PROBLEM, "--all --device", run_tune},
    {"emit", TAKES_PROBLEM, "--arch --plan --out --force --name --torch", run_emit},
    {"bundle", TAKES_WORD, "--arch --all --out --force --tp --ep --fp8 --precision --dry-run", run_bundle},
    {"verify", TAKES_WORD, "", run_verify},
    {"cache", TAKES_WORD, "", run_cache},
};

static wm_status run(int count, char **words) {
    for (int i = 1; i < count; i++)
        if (!strcmp(words[i], "--help") || !strcmp(words[i], "-h")) {
            fputs(USAGE, stdout);
            return WM_OK;
        }
    if (count == 2 && !strcmp(words[1], "--version")) {
        printf("warpmill %d.%d.%d\n", WM_VERSION_MAJOR, WM_VERSION_MINOR, WM_VERSION_PATCH);
        return WM_OK;
    }
    for (size_t i = 0; count > 1 && i < WM_COUNT(COMMANDS); i++)
        if (!strcmp(words[1], COMMANDS[i].name)) {
            request r;
            WM_TRY(parse_request(&COMMANDS[i], (wm_words){words + 2, words + count}, &r));
            return COMMANDS[i].run(&r);
        }
    return WM_INVALID("the command is \"%s\": it must be info, selftest, plan, compile, bench, tune, emit, bundle, "
                      "verify or cache; see --help",
                      count > 1 ? words[1] : "");
}

int main(int count, char **words) {
    wm_status status = run(count, words);
    if (fflush(stdout) != 0 && status == WM_OK)
        status = WM_FAIL(WM_IO_ERROR, "cannot write the output: %m");
    for (char warning[1024]; wm_take_warning(warning, sizeof warning);)
        fprintf(stderr, "warpmill: warning: %s\n", warning);
    if (status != WM_OK)
        fprintf(stderr, "warpmill: %s\n", wm_last_error());
    return status == WM_OK ? 0 : status == WM_INVALID_ARGUMENT ? 2 : 1;
}
