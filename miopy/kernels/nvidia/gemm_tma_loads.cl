{# Where gemm_tma.cl's tiles lie, and how their pixels and weights reach local memory. #}
#define PER_LINE (LINE_BYTES / ELEMENT_BYTES)
// The taps that one box of pixels serves, and the boxes that a tile needs.
#define INNER_W (HALO >= 1 ? TAPS_W : 1)
#define INNER_H (HALO >= 2 ? TAPS_H : 1)
#define OUTER_W (HALO >= 1 ? min(TAPS_W, (index_t)1) : TAPS_W)
#define OUTER_H (HALO >= 2 ? min(TAPS_H, (index_t)1) : TAPS_H)
#define BOXES (CEIL_DIV(CHANNELS, PER_LINE) * OUTER_W * OUTER_H * TAPS_D)
// Of one group, as CHANNELS and FILTERS are.
#define COLUMNS (FILTERS * COLUMN_PHASES)

// Its first column and pixel, and the boxes of its split. It reads from `plane` on, which is `d` unless taps roll.
typedef struct { index_t column, group, w, h, d, n, plane, split, first_box, end_box; } Tile;

{% if ROLLED_TAPS > 1 %}
// Each work-group has a run of tiles. It starts early, on those that only prepare its first result's sums.
#define PREPARING (ROLLED_TAPS - 1)
#define RUN CEIL_DIV(TILES - PREPARING, WALKERS)
#define FIRST_TILE ((uindex_t)get_group_id(0) * RUN)
#define END_TILE min(FIRST_TILE + RUN + PREPARING, (uindex_t)TILES)
#define TILE_STEP 1
#define IS_FIRST(number) (number == FIRST_TILE)
{% else %}
#define FIRST_TILE get_group_id(0)
#define END_TILE TILES
#define TILE_STEP WALKERS
#define IS_FIRST(number) (number < WALKERS)
{% endif %}
#define FOR_EACH_TILE(number) NO_UNROLL for (uindex_t number = FIRST_TILE; number < END_TILE; number += TILE_STEP)

// Stride phases differ in their work, so each lap of the work-groups takes one. Gives the number within the phase.
INLINE uindex_t take_phase(index_t *phase, Sizes sizes, uindex_t number) {
    if (PHASES == 1) return number;
    const uindex_t first = number / (WALKERS * PHASES) * WALKERS, lap = min((uindex_t)WALKERS, TILES / PHASES - first);
    *phase = (number - first * PHASES) / lap;
    return first + (number - first * PHASES) % lap;
}

INLINE Tile locate_tile(Sizes sizes, uindex_t number) {
    Tile tile;
{% if ROLLED_TAPS > 1 %}
    const bool has_started = number >= FIRST_TILE + PREPARING;
    tile.plane = peel(&number, COUNT_D + PREPARING);
    // A tile that only prepares lies beyond the result, and so stores nothing.
    tile.d = has_started && tile.plane >= PREPARING ? tile.plane - PREPARING : COUNT_D;
{% endif %}
    tile.column = peel(&number, CEIL_DIV(COLUMNS, TILE_N)) * TILE_N;
    tile.group = peel(&number, GROUPS);
    tile.w = peel(&number, CEIL_DIV(COUNT_W, BOX_W)) * BOX_W;
    tile.h = peel(&number, CEIL_DIV(COUNT_H, BOX_H)) * BOX_H;
    if (ROLLED_TAPS == 1) tile.plane = tile.d = peel(&number, CEIL_DIV(COUNT_D, BOX_D)) * BOX_D;
    tile.n = (SPLITS == 1 ? number : peel(&number, CEIL_DIV(BATCH, BOX_N))) * BOX_N;
    tile.split = SPLITS == 1 ? 0 : number;
    tile.first_box = BOXES * tile.split / SPLITS, tile.end_box = BOXES * (tile.split + 1) / SPLITS;
    return tile;
}

INLINE Tile enter_tile(Sizes *sizes, uindex_t number) {
    index_t phase = 0;
    number = take_phase(&phase, *sizes, number);
    sizes->phase = phase;
    return locate_tile(*sizes, number);
}

// A box's first element in the source, and its first tap. Its channel counts from `first_channel`, its group's.
typedef struct { index_t first_channel, channel, w, h, d, n, tap_w, tap_h, tap_d; } Corner;

INLINE Corner locate_box(Sizes sizes, Tile tile, uindex_t box) {
    Corner corner;
    corner.first_channel = tile.group * CHANNELS;
    corner.channel = peel(&box, CEIL_DIV(CHANNELS, PER_LINE)) * PER_LINE;
    corner.tap_w = HALO >= 1 ? 0 : peel(&box, TAPS_W);
    corner.tap_h = HALO >= 2 ? 0 : peel(&box, TAPS_H);
    corner.tap_d = box, corner.n = tile.n;
    corner.w = ORIGIN_W + tile.w * STEP_W + corner.tap_w * TAP_STEP_W;
    corner.h = ORIGIN_H + tile.h * STEP_H + corner.tap_h * TAP_STEP_H;
    corner.d = ORIGIN_D + tile.plane * STEP_D + corner.tap_d * TAP_STEP_D;
    return corner;
}

// What TMA signals. With REWRITERS it is a signal of its own, behind those of both rings.
INLINE shared_t landed_signal(Ring ring) {
    return REWRITERS ? ring.signals + (PIXEL_STAGES + WEIGHT_STAGES) * 16 + ring.slot * 8 : filled_signal(ring);
}

{% if input_activation %}
{% include "nvidia/pixel_activation.cl" %}
{% endif %}
{% if GATHERERS %}
{% include "nvidia/pixel_gather.cl" %}
{% elif PIECE_W %}
{% include "nvidia/pixel_transposition.cl" %}
{% elif PIXELS_TRANSPOSED %}
// Channels first, with one tap: a line is 64 pixels of a channel.
INLINE Tensor pixel_tensor(global const element_t *source, Sizes sizes) {
    return (Tensor){ source, { SOURCE_W, GROUPS * CHANNELS, BATCH, 1, 1 },
                     { 1, SOURCE_STRIDE_C, SOURCE_STRIDE_N, 8, 8 }, { 64, PER_LINE, 1, 1, 1 }, { 1, 1, 1, 1, 1 } };
}

INLINE void load_pixels(Ring ring, TensorMap map, Corner corner) {
    await_free(ring);
    arrive_announcing(landed_signal(ring), BOX_BYTES);
    WARP_UNROLL for (int row = 0; row < TILE_M; row += 64)
        copy_box(slot_of(ring) + row * LINE_BYTES, map, corner.w + row % BOX_W, corner.first_channel + corner.channel,
                 corner.n + row / BOX_W, 0, 0, landed_signal(ring));
}
{% else %}
INLINE Tensor pixel_tensor(global const element_t *source, Sizes sizes) {
    return (Tensor){ source, { GROUPS * CHANNELS, SOURCE_W, SOURCE_H, SOURCE_D, BATCH },
                     { 1, SOURCE_STRIDE_W, SOURCE_STRIDE_H, SOURCE_STRIDE_D, SOURCE_STRIDE_N },
                     { PER_LINE, LOADED_W, LOADED_H, BOX_D, BOX_N }, { 1, STEP_W, STEP_H, STEP_D, 1 }, REWRITERS > 0 };
}

INLINE void load_pixels(Ring ring, TensorMap map, Corner corner) {
    await_free(ring);
    arrive_announcing(landed_signal(ring), BOX_BYTES);
    copy_box(slot_of(ring), map, corner.first_channel + corner.channel, corner.w, corner.h, corner.d, corner.n,
             landed_signal(ring));
}
{% endif %}

INLINE Tensor weight_tensor(global const element_t *w, Sizes sizes) {
{% if DEALT %}
    // Axes 1 to 3 deal the filters to the tile's lines as column_on_line does.
    return (Tensor){ w, { W_FILTER, 2, 4, STORE_WIDTH / 2, GROUPS * FILTERS / (4 * STORE_WIDTH) },
                     { 1, W_FILTER, STORE_WIDTH * W_FILTER, 2 * W_FILTER, 4 * STORE_WIDTH * W_FILTER },
                     { PER_LINE, 2, 4, STORE_WIDTH / 2, TILE_N / (4 * STORE_WIDTH) }, { 1, 1, 1, 1, 1 } };
{% elif WEIGHTS_TRANSPOSED %}
    return (Tensor){ w, { FILTERS, KERNEL_W, KERNEL_H, KERNEL_D, GROUPS * CHANNELS },
                     { 1, W_TAP, KERNEL_W * W_TAP, KERNEL_H * KERNEL_W * W_TAP, W_CHANNEL },
                     { 64, 1, 1, 1, PER_LINE }, { 1, 1, 1, 1, 1 } };
{% else %}
    // Merged phases read neighbouring taps, and zeros where they have none.
    return (Tensor){ w, { CHANNELS, KERNEL_W, KERNEL_H, KERNEL_D, GROUPS * FILTERS },
                     { 1, W_TAP, KERNEL_W * W_TAP, KERNEL_H * KERNEL_W * W_TAP, W_FILTER },
                     { PER_LINE, COLUMN_PHASES, 1, 1, TILE_N / COLUMN_PHASES }, { 1, 1, 1, 1, 1 } };
{% endif %}
}

// The weights of SLOT_H x SLOT_W taps, from the box's tap (first_h, first_w) on.
INLINE void load_weights(Ring ring, TensorMap map, Sizes sizes, Tile tile, Corner corner, int first_h, int first_w) {
    await_free(ring);
    arrive_announcing(filled_signal(ring), SLOT_H * SLOT_W * TAP_BYTES);
    NO_UNROLL for (uint part = 0; part < SLOT_H * SLOT_W * ROLLED_TAPS; part++) {
        const int tap = part / ROLLED_TAPS;
        const index_t w = FIRST_TAP_W + (corner.tap_w + first_w + tap % SLOT_W) * FILTER_STEP_W;
        const index_t h = FIRST_TAP_H + (corner.tap_h + first_h + tap / SLOT_W) * FILTER_STEP_H;
        const index_t d = FIRST_TAP_D + (corner.tap_d + (int)(part % ROLLED_TAPS)) * FILTER_STEP_D;
        const shared_t target = slot_of(ring) + part * (TAP_BYTES / ROLLED_TAPS), signal = filled_signal(ring);
{% if DEALT %}
        copy_box(target, map, ((d * KERNEL_H + h) * KERNEL_W + w) * W_TAP + corner.channel, 0, 0, 0,
                 (tile.group * FILTERS + tile.column) / (4 * STORE_WIDTH), signal);
{% elif WEIGHTS_TRANSPOSED %}
        WARP_UNROLL for (int column = 0; column < TILE_N; column += 64)
            copy_box(target + column * LINE_BYTES, map, tile.column + column, w, h, d,
                     corner.first_channel + corner.channel, signal);
{% else %}
        copy_box(target, map, corner.channel, w, h, d, tile.group * FILTERS + tile.column / COLUMN_PHASES, signal);
{% endif %}
    }
}
