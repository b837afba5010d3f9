/* The SM90 family: which tiles are candidates, and the settings that follow from a tile. */
#include "base/error.h"
#include "plan/family.h"
#include "plan/sm90_cost.h"
#include "shared/params.h"
#include "shared/sm90_shape.h"

enum { BLOCK_OVERHEAD_BYTES = 1024 /* the driver's share of each block's shared memory */, MAX_SPLIT_TILES = 65535 };

static const char *declines(const wm_problem *problem, const wm_device *device) {
    if (device->arch != 90)
        return "the tensor-core kernels need Hopper (sm_90a)";
    if (problem->k == 0)
        return "K is 0";
    if (problem->a_type == TYPE_BF16 && problem->k % 8)
        return "tensor cores need K to be a multiple of 8 if a is BF16";
    if (problem->operands == A_UNFIT_FOR_TMA)
        return "tensor cores need a to have stride 1 along K, and its address and other strides in multiples of 16 "
               "bytes";
    if (problem->operands == B_UNFIT_FOR_TMA)
        return "tensor cores need b to have stride 1 along K, and its address and other strides in multiples of 16 "
               "bytes";
    return NULL;
}

static const struct {
    i32 kernel, m, n;
    bool serves_groups;
} TILES[] = {
    {KERNEL_SKINNY, 8, 64, true},   {KERNEL_SKINNY, 8, 128, true},  {KERNEL_SKINNY, 16, 64, true},
    {KERNEL_SKINNY, 16, 128, true}, {KERNEL_SKINNY, 32, 64, true},  {KERNEL_TALL, 64, 32, false},
    {KERNEL_TALL, 64, 48, false},   {KERNEL_TALL, 64, 64, true},    {KERNEL_TALL, 64, 96, false},
    {KERNEL_TALL, 64, 112, false},  {KERNEL_TALL, 64, 128, true},   {KERNEL_TALL, 128, 48, false},
    {KERNEL_TALL, 128, 64, true},   {KERNEL_TALL, 128, 80, false},  {KERNEL_TALL, 128, 96, false},
    {KERNEL_TALL, 128, 112, false}, {KERNEL_TALL, 128, 128, true},  {KERNEL_TALL, 128, 144, false},
    {KERNEL_TALL, 128, 160, false}, {KERNEL_TALL, 128, 192, true},  {KERNEL_TALL, 128, 256, true},
    {KERNEL_TALL, 192, 128, true},  {KERNEL_TALL, 256, 112, false}, {KERNEL_TALL, 256, 128, true},
};

static void visit_variants(const wm_problem *problem, const wm_device *device, wm_config config,
                           wm_config_visitor *visit, void *context) {
    static const i32 SPLITS[] = {2, 3, 4, 6, 8};
    const bool is_large = config.kernel == KERNEL_TALL && config.tile_m > SLAB_ROWS && config.tile_n > 96;
    const i64 tiles = wm_most_tiles(problem, config.tile_m, config.tile_n);
    for (config.room = 1; config.room <= (is_large ? 1 : 4); config.room *= 2) {
        config.split = 1;
        config.resident = config.room;
        for (config.pair = PAIR_NONE; config.pair <= (is_large ? PAIR_DOWN : PAIR_NONE); config.pair++)
            if (config.pair != PAIR_DOWN || problem->group_rows > config.tile_m / 2)
                visit(context, &config);
        config.pair = PAIR_NONE;
        for (size_t i = 0; problem->layout == LAYOUT_DENSE && i < WM_COUNT(SPLITS); i++) {
            config.split = SPLITS[i];
            if (tiles * config.split <= (i64)device->sms * config.room)
                visit(context, &config);
        }
        /* Leaving half of each SM free lets the next kernel set itself up meanwhile. */
        config.split = 1;
        config.resident = config.room / 2;
        if (config.resident && tiles > wm_block_limit(problem, device, config.resident))
            visit(context, &config);
    }
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_config_visitor *visit, void *context) {
    const bool is_dense = problem->layout == LAYOUT_DENSE;
    for (size_t i = 0; i < WM_COUNT(TILES); i++) {
        const bool is_skinny = TILES[i].kernel == KERNEL_SKINNY;
        /* Far too low a tile would read b many times, and one much too high has a lower twin. */
        const bool is_too_low = is_skinny && problem->a_type != TYPE_BF16 && problem->group_rows > 4 * TILES[i].m;
        const bool is_too_high =
            is_dense && TILES[i].m > 8 && problem->m <= TILES[i].m - (is_skinny ? TILES[i].m / 2 : SLAB_ROWS);
        if (!is_too_low && !is_too_high && (is_dense || TILES[i].serves_groups))
            visit_variants(problem, device, wm_open_config(TILES[i].kernel, TILES[i].m, TILES[i].n), visit, context);
    }
}

static void choose(i32 *setting, i32 value) {
    if (*setting == CHOOSE)
        *setting = value;
}

static const char *check_config(const wm_problem *problem, const wm_device *device, const wm_config *c) {
    const bool is_tall = c->kernel == KERNEL_TALL;
    if (is_tall && (c->tile_m % SLAB_ROWS || c->tile_m < SLAB_ROWS || c->tile_m > MAX_TILE_ROWS || c->tile_n % 16 ||
                    c->tile_n < 16 || (c->tile_n > WIDEST_PIECE && (c->tile_n != 256 || c->tile_m != 128))))
        return "a tall tile is 64, 128, 192 or 256 rows by a multiple of 16 up to 192, or 128 by 256";
    if (!is_tall && ((c->tile_m != 8 && c->tile_m != 16 && c->tile_m != 32) || (c->tile_n != 64 && c->tile_n != 128)))
        return "a skinny tile is 8, 16 or 32 rows by 64 or 128";
    if (is_tall && problem->a_type == TYPE_BF16)
        return "only the skinny kernel quantises a";
    if (c->resident > c->room)
        return "resident may not pass room";
    if (c->pair && (!is_tall || c->split > 1 || wm_usable_sms(problem, device) < 2))
        return "a pair needs the tall kernel, no split and two SMs";
    if (c->pair == PAIR_DOWN && c->tile_m != 128 && problem->layout != LAYOUT_DENSE)
        return "in a grouped call, only tiles of 128 rows pair downwards";
    if (c->split > 1 && (problem->layout != LAYOUT_DENSE || problem->batch_invariant))
        return "only a dense call that need not be batch-invariant can split K";
    if (c->split > 1 && (c->tile_m == MAX_TILE_ROWS || c->tile_n > WIDEST_PIECE))
        return "a tile with a side of 256 cannot split K";
    if (c->split > wm_ceil_div(problem->k, SCALE_BLOCK))
        return "each block of a split needs at least 128 of K";
    return NULL;
}

static wm_spec spec_of(const wm_problem *problem, const wm_config *c) {
    return (wm_spec){
        .kernel = c->kernel,
        .layout = problem->layout,
        .tile_m = c->tile_m,
        .tile_n = c->tile_n,
        .a_type = problem->a_type,
        .b_type = problem->b_type,
        .d_type = problem->d_type,
        .c_type = problem->c_type,
        .bias_type = problem->bias_type,
        .a_scale_type = problem->a_scale_type,
        .b_scale_type = problem->b_scale_type,
        .index_type = problem->index_type,
        .b_scale_per_row = problem->b_scale_per_row,
        .pair = c->pair,
        .splits_k = c->split > 1,
    };
}

static i32 most_stages(const wm_spec *spec, i32 room_bytes) {
    const wm_sm90_shape shape = wm_sm90_shape_of(*spec);
    return wm_min(MAX_STAGES, (room_bytes - SCALES_AT - shape.staging_bytes) / (shape.stage_bytes + shape.scale_bytes));
}

/* Divides a block's shared memory between the ring and the output staging. */
static const char *fit_memory(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_config *c = &plan->config;
    wm_spec *spec = &plan->spec;
    const i32 room_bytes = (device->shared_bytes + BLOCK_OVERHEAD_BYTES) / c->room - BLOCK_OVERHEAD_BYTES;
    const i32 piece_chunks = wm_sm90_shape_of(*spec).wgmma_n / wm_sm90_shape_of(*spec).chunk_cols;
    const i32 fewest_stages = problem->a_type == TYPE_BF16 ? QUANTIZER_WARPS : c->stages == CHOOSE ? 3 : 2;
    if (c->kernel != KERNEL_TALL || c->split > 1 || problem->d_type == TYPE_FP32 || !problem->d_fits_tma)
        c->staging = 0;
    if (c->staging > piece_chunks && c->staging != 2 * piece_chunks)
        return "staging must hold at most one piece of the tile, or exactly two";
    spec->staging = c->staging;
    if (c->staging == CHOOSE) {
        /* A ring of four comes first, then room for a whole piece, then a longer ring. */
        spec->staging = piece_chunks;
        while (spec->staging > 1 && most_stages(spec, room_bytes) < (c->stages == CHOOSE ? 4 : c->stages))
            spec->staging--;
        c->staging = spec->staging;
    }
    const i32 steps = wm_ceil_div(wm_ceil_div(problem->k, SCALE_BLOCK), c->split);
    const i32 stages = most_stages(spec, room_bytes);
    /* With a longer ring, a split tile's blocks finish further apart. */
    const i32 useful = wm_max(fewest_stages, c->kernel == KERNEL_TALL ? wm_min(steps, 6) : steps);
    choose(&c->stages, c->split > 1 ? wm_min(stages, useful) : stages);
    if (c->stages < fewest_stages)
        return "too few stages fit in shared memory";
    plan->shared_bytes = wm_sm90_shared_bytes(*spec, c->stages);
    return plan->shared_bytes > room_bytes ? "it does not fit in shared memory" : NULL;
}

static const char *lay_out_grid(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_config *c = &plan->config;
    const i32 members = c->pair ? 2 : 1;
    const wm_tiling tiling = wm_tiling_of(plan->spec);
    const i64 tiles = wm_most_tiles(problem, wm_worker_rows(tiling), wm_worker_cols(tiling));
    const i32 limit = wm_block_limit(problem, device, c->resident) / members;
    plan->cluster_blocks = members * c->split;
    plan->workers = tiles < limit ? wm_max(1, (i32)tiles) : limit;
    if (c->split > 1) {
        if (tiles > MAX_SPLIT_TILES ||
            (wm_usable_sms(problem, device) < device->sms && (tiles ? tiles : 1) * c->split > limit))
            return "a split needs a cluster for each tile, and there are too many";
        plan->workers = wm_max(1, (i32)tiles);
    }
    if (problem->layout != LAYOUT_DENSE || c->split > 1 || c->kernel == KERNEL_SKINNY)
        c->tail = 1;
    if (problem->layout != LAYOUT_DENSE || tiles == 0) {
        choose(&c->tail, 1);
        return NULL;
    }
    /* Cut the last wave's tiles by rows if that gives idle workers a share. */
    const i32 left_over = (i32)(tiles % plan->workers), slabs = wm_ceil_div(wm_min(problem->m, c->tile_m), SLAB_ROWS);
    const i32 parts = left_over ? wm_min(slabs, plan->workers / left_over) : 1;
    choose(&c->tail, slabs == 4 && parts == 3 ? 2 : parts);

    /* Workers that would not shorten the job only draw power. */
    if (c->tail == 1)
        plan->workers = wm_ceil_div((i32)tiles, wm_ceil_div((i32)tiles, plan->workers));
    return NULL;
}

/* These rules come from timing each setting against its neighbours on an H100 and an H200. Each is worth 1 to 5%. */
static const char *choose_loads(const wm_problem *problem, wm_plan *plan) {
    enum { L2_SHARE_BYTES = 16 << 20 }; /* of an operand that is to stay in L2 while the other one streams past */
    wm_config *c = &plan->config;
    const bool is_dense = problem->layout == LAYOUT_DENSE;
    const i32 worker_rows = wm_worker_rows(wm_tiling_of(plan->spec));
    const bool has_full_tiles =
        is_dense && c->tail == 1 && (problem->m % worker_rows == 0 || (problem->m <= c->tile_m && !c->pair));
    if (c->kernel == KERNEL_SKINNY)
        c->box = c->tile_m;
    choose(&c->box, has_full_tiles ? c->tile_m >> (c->pair == PAIR_ACROSS) : is_dense ? SLAB_ROWS : 32);

    const bool keeps_b = (i64)problem->n * problem->k <= L2_SHARE_BYTES && problem->group_rows >= problem->n;
    const i32 band_rows = keeps_b ? 512 : wm_min(8192, wm_max(2048, L2_SHARE_BYTES / problem->k));
    const i32 tile_rows = wm_max(1, wm_ceil_div(problem->group_rows, worker_rows));
    const i32 band = wm_max(1, band_rows / worker_rows);
    choose(&c->band, is_dense ? wm_ceil_div(tile_rows, wm_ceil_div(tile_rows, band)) : band);
    choose(&c->prefetch, !is_dense                                                     ? 0
                         : problem->constant_weights                                   ? c->stages
                         : c->split > 1 || (c->kernel == KERNEL_SKINNY && c->room > 1) ? 4
                                                                                       : 2);
    choose(&c->evict, is_dense && problem->m <= 256 ? EVICT_ALWAYS : EVICT_IF_READ_ONCE);
    choose(&c->ahead, !is_dense || (i64)problem->n * problem->k > 2 * L2_SHARE_BYTES);
    if (c->box % 8 || (has_full_tiles ? c->tile_m : SLAB_ROWS) % c->box)
        return "box must be a multiple of 8 that divides 64, or the tile's rows if every tile is full";
    return NULL;
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_config *c = &plan->config;
    choose(&c->split, 1);
    choose(&c->pair, 0);
    choose(&c->room, c->resident == CHOOSE ? 1 : c->resident);
    choose(&c->resident, c->room);
    const char *fault = check_config(problem, device, c);
    if (fault)
        return fault;
    plan->spec = spec_of(problem, c);
    if ((fault = fit_memory(problem, device, plan)) || (fault = lay_out_grid(problem, device, plan)))
        return fault;
    const wm_sm90_shape shape = wm_sm90_shape_of(plan->spec);
    plan->threads = shape.threads;
    if (c->room > shape.resident)
        return "it needs too many registers";

    if ((fault = choose_loads(problem, plan)))
        return fault;
    wm_sm90_estimate(problem, device, plan);
    return NULL;
}

const wm_family wm_sm90_family = {declines, candidates, complete};
