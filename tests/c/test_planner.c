/* Holds the plans of seeded random problems to the hardware's limits and the caller's options. */
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/hash.h"
#include "check.h"
#include "plan/cost/portable.h"
#include "plan/cost/sm90.h"
#include "problems.h"

static wm_problem random_problem(void) {
    wm_problem p = fp8_problem(LAYOUT_DENSE, random_below(2 << random_below(18)), random_below(2 << random_below(17)),
                               8 * random_below(2 << random_below(13)), 1);
    p.layout = random_below(4);
    p.groups = p.layout ? 1 + random_below(2 << random_below(12)) : 1;
    p.group_rows = wm_guess_group_rows(&p, random_below(2) ? random_below(500) : 0);
    p.a = random_below(3) ? with_scales(RANDOM_OF(FORMAT_E4M3_1X128, FORMAT_E5M2_1X128)) : wm_plain_format(TYPE_BF16);
    p.d_type = RANDOM_OF(TYPE_BF16, TYPE_FP32);
    p.c_type = RANDOM_OF(TYPE_NONE, TYPE_FP32);
    p.b = with_scales(RANDOM_OF(FORMAT_E4M3_1X128, FORMAT_E4M3_128X128));
    p.d_fits_tma = random_below(2);
    p.terms.sm_budget = RANDOM_OF(0, 0, 1, 7, 66, 131, 1000);
    p.terms.batch_invariant = random_below(2);
    p.terms.constant_weights = random_below(2);
    p.terms.power_of_two_scales = random_below(4) > 0;
    p.b_order = p.a.type == TYPE_BF16 ? ORDER_ALONG_K : RANDOM_OF(ORDER_ALONG_K, ORDER_ALONG_K, ORDER_ACROSS_K);
    return p;
}

/* The same sizes, for any of the other operations. */
static wm_problem random_gemm(void) {
    wm_problem p = random_problem();
    p.layout = 1 + random_below(LAYOUT_TABLE);
    p.groups = 1 + random_below(2 << random_below(8));
    p.group_rows = wm_guess_group_rows(&p, 0);
    p.a = p.b = wm_plain_format(RANDOM_OF(TYPE_BF16, TYPE_BF16, TYPE_FP16, TYPE_TF32, TYPE_E4M3, TYPE_FP32, TYPE_FP64));
    p.a_order = RANDOM_OF(ORDER_ALONG_K, ORDER_ALONG_K, ORDER_ACROSS_K, ORDER_ODD_ALONG_K);
    p.b_order = RANDOM_OF(ORDER_ALONG_K, ORDER_ALONG_K, ORDER_ACROSS_K, ORDER_ODD_ACROSS_K);
    p.activation = RANDOM_OF(ACT_NONE, ACT_GELU);
    p.terms.schedule = p.layout == LAYOUT_BATCH && !p.terms.batch_invariant ? random_below(4) : WM_ANY_SCHEDULE;
    p.terms.workspace_bytes = p.layout == LAYOUT_BATCH && (p.terms.schedule || random_below(2)) ? INT64_MAX : 0;
    if (p.layout == LAYOUT_K_SHARES) {
        p.a = wm_plain_format(TYPE_BF16);
        p.b = wm_plain_format(TYPE_TF32);
        p.c_type = TYPE_NONE;
    }
    return p;
}

static int tmem_plans;

static void check_tmem_limits(const wm_problem *p, const wm_device *device, const wm_plan *plan, const char *name) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const wm_sm90_frame s = wm_sm90_frame_of(*wm_pipeline_spec_of(plan));
    const bool is_prenorm = p->layout == LAYOUT_K_SHARES;
    const i32 other_columns = is_prenorm ? 128 : 4 + 4 * wm_ceil_div(c->tile_n, 128);
    tmem_plans++;
    CHECK(device->arch / 10 == 10 && device->opts_in_to_tmem && (is_prenorm || p->terms.power_of_two_scales), "%s",
          name);
    CHECK(c->tile_m == 128 && c->tile_n % 16 == 0 && c->tile_n >= 16 && c->tile_n <= 256, "%s", name);
    CHECK(s.tmem_columns >= 32 && s.tmem_columns <= 512 && !(s.tmem_columns & (s.tmem_columns - 1)), "%s", name);
    CHECK(s.accumulators * c->tile_n + other_columns <= s.tmem_columns && (s.accumulators == 2 || c->tile_n == 256),
          "%s", name);
    CHECK(!wm_pipeline_spec_of(plan)->b_transposed ||
              ((s.square == 32 || s.square == 64 || s.square == 128) && c->tile_n % s.square == 0),
          "%s", name);
    CHECK(s.scales_at % 128 == 0 && s.scale_bytes % 128 == 0 && c->stages >= 3, "%s", name);
    /* One worker fewer would need another wave. */
    const i32 tiles =
        wm_ceil_div(p->m, 128 << (c->pair == PAIR_DOWN)) * wm_ceil_div(p->n, c->tile_n << (c->pair == PAIR_ACROSS));
    if (p->layout == LAYOUT_DENSE && plan->workers > 1)
        CHECK(wm_ceil_div(tiles, plan->workers - 1) > wm_ceil_div(tiles, plan->workers), "%s", name);
}

static void check_limits(const wm_problem *p, const wm_device *device, const wm_plan *plan) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    char name[sizeof((wm_plan_info *)0)->name];
    wm_name_config(&plan->config, name, sizeof name);
    CHECK(plan->workers >= 1 && isfinite(plan->estimated_us) && plan->estimated_us >= 0, "%s", name);
    CHECK(!p->terms.sm_budget || p->terms.sm_budget >= device->sms ||
              plan->workers * plan->cluster_blocks <= p->terms.sm_budget,
          "%s", name);

    CHECK(!device->largest_cluster || plan->cluster_blocks <= device->largest_cluster, "%s", name);

    wm_config parsed;
    wm_plan again;
    CHECK(wm_parse_config(name, &parsed) == WM_OK && wm_plan_as_named(p, device, &parsed, &again) == WM_OK, "%s",
          wm_last_error());
    CHECK(!memcmp(&again.config, &plan->config, sizeof again.config) &&
              !memcmp(&again.spec, &plan->spec, sizeof again.spec),
          "%s names another plan", name);
    CHECK(plan->workspace_bytes <= (p->terms.workspace_bytes ? 64 << 20 : 0) && plan->streamers <= plan->workers, "%s",
          name);
    CHECK(!p->terms.batch_invariant || (c->split <= 1 && !plan->streamers), "%s", name);
    CHECK(plan->shared_bytes <= device->shared_bytes && plan->threads <= 1024, "%s", name);
    CHECK(device->arch == 90 || c->family == &wm_tmem_family || (plan->cluster_blocks == 1 && !has_pipeline(plan)),
          "%s", name);
    if (c->family == &wm_tmem_family)
        check_tmem_limits(p, device, plan, name);
    CHECK(c->family != &wm_portable_family ||
              plan->shared_bytes >= wm_portable_frame_of(*(const wm_portable_spec *)plan->spec.values).shared_bytes,
          "%s", name);
    if (!has_pipeline(plan))
        return;

    const wm_sm90_frame s = wm_sm90_frame_of(*wm_pipeline_spec_of(plan));
    CHECK(c->room * (plan->shared_bytes + 1024) <= device->shared_bytes + 1024, "%s", name);
    CHECK(c->room * s.threads * s.entry_registers <= 65536 && plan->cluster_blocks <= 8, "%s", name);
    const i32 groups = s.threads / 128, loaders = groups - s.consumers;
    CHECK(s.consumers * s.consumer_registers + loaders * s.loader_registers <= groups * s.entry_registers, "%s", name);
    CHECK(s.stage_bytes % 1024 == 0 && s.a_bytes % 1024 == 0 && s.staging_bytes % 1024 == 0 && s.scale_bytes % 16 == 0,
          "%s", name);
    CHECK(c->stages >= (wm_quantizes(p) ? FEEDER_WARPS : 2) && c->stages <= MAX_STAGES, "%s", name);
    CHECK(c->split == 1 || c->split <= wm_ceil_div(p->k, s.strip_depth), "%s", name);
}

static void check_random_problems(const wm_device *device, int rounds) {
    for (int round = 0; round < rounds; round++) {
        const wm_problem p = round % 2 ? random_gemm() : random_problem();
        wm_plan *plans;
        size_t count;
        CHECK(wm_list_plans(&p, device, &plans, &count) == WM_OK, "%s", wm_last_error());
        CHECK(count > 0, "round %d has no plan", round);
        for (size_t i = 0; i < count; i++)
            check_limits(&p, device, &plans[i]);
        const wm_plan best = wm_best_plan(&p, device);
        CHECK(best.config.family != &wm_general_family, "round %d has only the last resort", round);
        free(plans);
    }
}

/* An engine meets every M, and each new kernel costs it a compilation. */
static void check_few_kernels_serve_every_m(const wm_device *device) {
    enum { MOST = 48 };
    wm_spec seen[MOST];
    size_t count = 0;
    for (i32 m = 1; m <= 8192; m += 1 + m / 256) {
        const wm_problem p = fp8_problem(LAYOUT_DENSE, m, 4096, 7168, 1);
        const wm_spec spec = wm_best_plan(&p, device).spec;
        size_t i = 0;
        while (i < count && memcmp(&seen[i], &spec, sizeof spec) != 0)
            i++;
        CHECK(i < MOST, "more than %d kernels by M = %d", MOST, m);
        seen[i] = spec;
        count += i == count;
    }
}

/* The tiles that 6 groups of 24 rows are likely to have need two blocks on an SM, and those of 32 groups need three. */
static void check_resident_blocks_of_groups(const wm_device *device) {
    const wm_config config = wm_open_config(&wm_portable_family, 32, 128);
    wm_problem p = fp8_problem(LAYOUT_MASKED, 1024, 4096, 7168, 1);
    p.index_type = TYPE_INT32, p.group_rows = 24;
    for (i32 resident = 2; resident <= 3; resident++) {
        wm_plan plan;
        p.groups = resident == 2 ? 6 : 32;
        CHECK(wm_plan_as_named(&p, device, &config, &plan) == WM_OK, "%s", wm_last_error());
        CHECK((device->shared_bytes + 1024) / (plan.shared_bytes + 1024) == resident, "%d bytes", plan.shared_bytes);
    }
}

/* An H20 has the architecture of an H100, but not its FP64. */
static void check_who_widens_fp32(void) {
    wm_problem p = fp8_problem(LAYOUT_BATCH, 512, 512, 512, 1);
    p.a = p.b = wm_plain_format(TYPE_FP32);
    static const struct {
        const char *arch, *name;
        i32 product;
    } CARDS[] = {{"sm_90a", "NVIDIA H200", PRODUCT_FP64_MMA},
                 {"sm_90a", "NVIDIA H20", PRODUCT_FMA},
                 {"sm_80", "NVIDIA A100-SXM4-80GB", PRODUCT_FP64_MMA},
                 {"sm_89", "NVIDIA H100 as L40S", PRODUCT_FMA}};
    for (size_t i = 0; i < WM_COUNT(CARDS); i++) {
        wm_device device;
        CHECK(wm_device_preset(CARDS[i].arch, &device) == WM_OK, "%s", wm_last_error());
        snprintf(device.name, sizeof device.name, "%s", CARDS[i].name);
        const wm_plan plan = wm_best_plan(&p, &device);
        CHECK(((const wm_portable_spec *)plan.spec.values)->product == CARDS[i].product, "%s", device.name);
    }
}

/* The examples of FIPS 180-4, of one block and of two. */
static void check_sha256(void) {
    static const char TWO[] = "abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq";
    CHECK(!strcmp(wm_sha256("abc", 3).hex, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
          "one block");
    CHECK(
        !strcmp(wm_sha256(TWO, sizeof TWO - 1).hex, "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1"),
        "two");
}

int main(void) {
    wm_device device;
    CHECK(wm_device_preset("sm_90a", &device) == WM_OK, "%s", wm_last_error());
    check_random_problems(&device, 6000);
    check_few_kernels_serve_every_m(&device);
    check_resident_blocks_of_groups(&device);
    for (int share = 0; share < 30; share++) {
        device.sms = RANDOM_OF(2, 4, 8, 12, 16, 60);
        device.largest_cluster = RANDOM_OF(1, 2, 2, 4, 6);
        check_random_problems(&device, 50);
    }
    static const char *const OTHERS[] = {"sm_80",   "sm_86",   "sm_89",  "sm_120",
                                         "sm_100a", "sm_100a", "sm_121", "sm_103a"};
    for (size_t i = 0; i < WM_COUNT(OTHERS); i++) {
        CHECK(wm_device_preset(OTHERS[i], &device) == WM_OK, "%s", wm_last_error());
        device.opts_in_to_tmem = i % 2 == 1;
        check_random_problems(&device, 3000);
    }
    CHECK(tmem_plans > 5000, "only %d plans use tensor memory", tmem_plans);
    check_who_widens_fp32();
    check_sha256();
    return 0;
}
