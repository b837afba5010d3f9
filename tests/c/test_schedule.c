/* Walks the shipped scheduler as every block of every candidate plan would, and checks that each valid row meets each
 * tile column exactly once, with the right weights. */
#include <string.h>

#include "check.h"
#include "problems.h"
#include "shared/sm90_frame.h"

enum { MAX_ROWS = 1 << 17, MAX_GROUPS = 80, MAX_COLS = 128 };

typedef struct {
    wm_problem problem;
    i32 index[MAX_ROWS];
    i32 group_of_row[MAX_ROWS]; /* over all groups if masked; -1 for a row that must be left alone */
    i32 rows;
    u32 faults;
} job;

static i32 random_rows(void) {
    return wm_max(0, RANDOM_OF(0, 0, 1, 8, 32, 64, 128, 192, 256, 384) + random_below(3) - 1);
}

static void add_rows(job *j, i32 count, i32 id) {
    const bool is_bad = id < -1 || id >= j->problem.groups;
    for (; count > 0 && j->rows < MAX_ROWS; count--, j->rows++) {
        j->group_of_row[j->rows] = is_bad ? -1 : id;
        if (j->problem.layout == LAYOUT_CONTIGUOUS) {
            j->index[j->rows] = id;
            j->faults |= is_bad ? BAD_ID : 0;
        }
    }
}

static void make_ids(job *j) {
    const i32 alignment = RANDOM_OF(128, 128, 64, 1);
    for (i32 run = 0; run < j->problem.groups; run++) {
        add_rows(j,
                 (-j->rows & (alignment - 1)) +
                     (random_below(8) ? 0 : RANDOM_OF(128, 128, 4096, 5, 5, random_below(3) ? 256 : 40960)),
                 -1);
        const i32 rows = random_below(20) ? random_rows() : 4000 + random_below(900);
        add_rows(j, rows, random_below(40) ? random_below(j->problem.groups) : RANDOM_OF(-2, MAX_GROUPS));
    }
    j->problem.m = j->rows;
}

static void make_groups(job *j) {
    const bool is_masked = j->problem.layout == LAYOUT_MASKED;
    j->problem.m = RANDOM_OF(5, 16, 130, 385);
    add_rows(j, is_masked ? 0 : random_below(5), -1);
    for (i32 group = 0; group < j->problem.groups; group++) {
        const i32 rows = is_masked ? wm_min(random_rows(), j->problem.m) : random_rows();
        const bool is_bad = is_masked && !random_below(60);
        j->index[group] = is_bad ? j->problem.m + 1 : is_masked ? rows : j->rows;
        j->faults |= is_bad ? BAD_COUNT : 0;
        add_rows(j, rows, is_bad ? -1 : group);
        j->index[group + 1] = j->rows;
        add_rows(j, is_masked ? j->problem.m - rows : 0, -1);
    }
    if (!is_masked)
        j->problem.m = j->rows;
}

static void make_job(job *j, i32 layout) {
    const i32 n = RANDOM_OF(1, 64, 129, 256, 576, 1000), k = RANDOM_OF(128, 1024);
    j->problem = fp8_problem(layout, 0, n, k, layout ? RANDOM_OF(1, 3, 32, 33, 70) : 1);
    j->rows = 0;
    j->faults = 0;
    if (layout == LAYOUT_DENSE)
        add_rows(j, j->problem.m = random_rows() + RANDOM_OF(1, 1, 1024, 4500), 0);
    else if (layout == LAYOUT_CONTIGUOUS)
        make_ids(j);
    else
        make_groups(j);
    j->problem.group_rows = wm_guess_group_rows(&j->problem, RANDOM_OF(0, 8, 300));
}

static u8 visits[MAX_ROWS][MAX_COLS];

static void visit(const job *j, wm_tiling t, wm_tile tile) {
    CHECK(tile.readers && tile.rows <= t.tile_m && tile.col % t.tile_n == 0, "%d rows at column %d", tile.rows,
          tile.col);
    CHECK((tile.rows || t.pair == PAIR_DOWN) && (tile.col < j->problem.n || t.pair == PAIR_ACROSS), "an empty tile");
    CHECK(!tile.rows || (tile.row >= 0 && tile.row + tile.rows <= j->problem.m), "rows from %d", tile.row);
    /* The loader's second tensor map relies on this. */
    CHECK(!tile.rows || !wm_rows_are_aligned(t.layout) || tile.row % wm_slab_rows(t) == 0, "row %d", tile.row);
    const i32 first = wm_row_group(t.layout, tile.group) * j->problem.m + tile.row;
    for (i32 row = first; row < first + tile.rows; row++) {
        CHECK(j->group_of_row[row] == tile.group, "row %d is given to group %d", row, tile.group);
        visits[row][tile.col / t.tile_n]++;
    }
}

/* The blocks of a pair must take the same strips and agree on what they share, or they would hang. */
static i32 walk_worker(const job *j, const wm_schedule *s, wm_tiling t, i32 worker) {
    wm_walk walks[] = {wm_start_walk(s, worker, 0), wm_start_walk(s, worker, 1)};
    for (i32 count = 0;; count++) {
        wm_tile mine = {0}, other = {0};
        const bool has_tile = wm_next_tile(s, t, &walks[0], &mine);
        CHECK(!t.pair || wm_next_tile(s, t, &walks[1], &other) == has_tile, "worker %d", worker);
        if (!has_tile)
            return count;
        visit(j, t, mine);
        if (!t.pair)
            continue;
        visit(j, t, other);
        CHECK(mine.group == other.group &&
                  (t.pair == PAIR_DOWN ? mine.col == other.col : mine.row == other.row && mine.rows == other.rows),
              "worker %d", worker);
    }
}

static void check_plan(const job *j, const wm_plan *plan) {
    const wm_problem *p = &j->problem;

    u32 status = 0;
    wm_schedule s = {
        .index = j->index, .index_stride = 1, .status = &status, .m = p->m, .n = p->n, .groups = p->groups};
    const wm_tiling t = wm_plan_schedule(p, plan, &s);
    memset(visits, 0, (size_t)j->rows * sizeof visits[0]);
    for (i32 worker = 0; worker < plan->workers; worker++) {
        const i32 tiles = walk_worker(j, &s, t, worker);
        CHECK(plan->config.split <= 1 || tiles == 1, "a split worker has %d tiles", tiles);
    }
    const i32 cols = wm_ceil_div(p->n, t.tile_n);
    for (i32 row = 0; row < j->rows; row++)
        for (i32 col = 0; col < cols; col++)
            CHECK(visits[row][col] == (j->group_of_row[row] >= 0),
                  "layout %d, tile %dx%d: row %d meets column %d %d times", p->layout, t.tile_m, t.tile_n, row, col,
                  visits[row][col]);
    CHECK(status == j->faults, "the status is %u", status);
}

/* Tile numbers and row indices at their limits. */
static void check_largest_problem(void) {
    const wm_tiling t = {.layout = LAYOUT_DENSE, .tile_m = 256, .tile_n = 128};
    wm_schedule s = {.m = INT32_MAX - 65535, .n = 128, .groups = 1, .workers = 131, .band = 7};
    wm_cut_dense(&s, t, 2);
    i64 rows = 0, last_end = 0;
    for (i32 worker = 0; worker < s.workers; worker++) {
        wm_walk walk = wm_start_walk(&s, worker, 0);
        for (wm_tile tile; wm_next_tile(&s, t, &walk, &tile); rows += tile.rows)
            last_end = tile.row + tile.rows > last_end ? tile.row + tile.rows : last_end;
    }
    CHECK(rows == s.m && last_end == s.m, "%lld rows, ending at %lld", rows, last_end);
    for (int i = 0; i < 1000000; i++) {
        const u32 a = (u32)random_below(INT32_MAX) >> random_below(31),
                  b = 1 + ((u32)random_below(INT32_MAX) >> random_below(31));
        CHECK(wm_divide(a, wm_divisor_of(b)) == a / b, "%u / %u", a, b);
    }
}

int main(void) {
    static job j;
    static const i32 SM_COUNTS[] = {1, 2, 3, 78, 114, 131, 132};
    size_t checked = 0;
    for (int round = 0; round < 4 * 7 * 12; round++) {
        wm_device device;
        wm_plan *plans;
        size_t count;
        make_job(&j, round % 4);
        CHECK(wm_device_preset("sm_90a", &device) == WM_OK, "%s", wm_last_error());
        device.sms = SM_COUNTS[round % 7];
        CHECK(wm_list_plans(&j.problem, &device, &plans, &count) == WM_OK, "%s", wm_last_error());
        for (size_t i = 0; i < count && j.problem.m; i++, checked++)
            check_plan(&j, &plans[i]);
        free(plans);
    }
    check_largest_problem();
    CHECK(checked > 5000, "only %zu plans", checked);
    return 0;
}
