// The gradient of depthwise weights. The source is x, and the result's gradient is dy.
//
// A work-item keeps every tap's sums for WIDTH channels, and walks over tiles of ITEM_H by ITEM_W pixels of dy. It
// reads each pixel under a tile once. A work-group takes COLUMNS channels, and one of SPLITS shares of the tiles.
//
// With CHANNELS_FIRST, WIDTH and COLUMNS are 1, and a load is a RUN of neighbours along W instead. The source under a
// tile starts LEAD pixels into one.
//
// GROUPS counts the channels of dy. Each MULTIPLIER of them share one of x, and if those are several WIDTH is 1.
{% from "common/elements.cl" import wrapper with context %}
{% from "common/epilogue.cl" import finisher, result_type with context %}
{{ result_type(epilogue) }}
{{ finisher("finish", epilogue) }}
{{ wrapper(padding_mode) }}
{% include "generic/words.cl" %}
{% include "generic/group_sums.cl" %}

#define SPAN_H ((ITEM_H - 1) * STEP_H + (TAPS_H - 1) * TAP_STEP_H + 1)
#define SPAN_W ((ITEM_W - 1) * STEP_W + (TAPS_W - 1) * TAP_STEP_W + 1)
#define RUN (LOAD / WIDTH)
#define SOURCE_RUNS CEIL_DIV(LEAD + SPAN_W, RUN)
#define PIXEL_STRIDE (CHANNELS_FIRST ? 1 : GROUPS)
#define SOURCE_PIXEL_STRIDE (CHANNELS_FIRST ? 1 : GROUPS / MULTIPLIER)
#define TILES_H CEIL_DIV(RESULT_H, ITEM_H)
#define TILES_W CEIL_DIV(RESULT_W, ITEM_W)

typedef struct {
    uint dy[ITEM_H][ITEM_W / RUN][LOAD_WORDS], source[SPAN_H][SOURCE_RUNS][LOAD_WORDS];
    index_t first_h, first_w;
} Tile;

INLINE bool is_in_dy(const Tile *tile, Sizes sizes, int i, int j) {
    return (RESULT_H % ITEM_H == 0 || tile->first_h + i < RESULT_H)
        & (RESULT_W % ITEM_W == 0 || tile->first_w + j < RESULT_W);
}

INLINE void read_tile(Tile *tile, global const source_t *dy, global const source_t *source, Sizes sizes, uindex_t n) {
    tile->first_w = peel(&n, TILES_W) * ITEM_W, tile->first_h = peel(&n, TILES_H) * ITEM_H;
    const index_t source_n = CHANNELS_FIRST ? n / PLANES * (GROUPS / MULTIPLIER) * PLANES + n % PLANES : n;
    if (CHANNELS_FIRST) n = n / PLANES * GROUPS * PLANES + n % PLANES;
    dy += (((index_t)n * RESULT_H + tile->first_h) * RESULT_W + tile->first_w) * PIXEL_STRIDE;
    UNROLL for (int i = 0; i < ITEM_H; i++)
        UNROLL for (int j = 0; j < ITEM_W; j += RUN)
            read_words(tile->dy[i][j / RUN], dy + (i * RESULT_W + j) * PIXEL_STRIDE, is_in_dy(tile, sizes, i, j));
    const index_t top = ORIGIN_H + tile->first_h * STEP_H, left = ORIGIN_W + tile->first_w * STEP_W - LEAD;
    source += ((source_n * SOURCE_H + top) * SOURCE_W + left) * SOURCE_PIXEL_STRIDE;
    UNROLL for (int i = 0; i < SPAN_H; i++)
        UNROLL for (int j = 0; j < SOURCE_RUNS; j++) {
            const index_t h = wrap(top + i, SOURCE_H), w = wrap(left + j * RUN, SOURCE_W);
            read_words(tile->source[i][j], source + ((h - top) * SOURCE_W + w - left) * SOURCE_PIXEL_STRIDE,
                       within(h, SOURCE_H) & within(w, SOURCE_W));
        }
}

INLINE float lane_of(const uint *words, int lane) { return element_of(words[lane / PER_WORD], lane % PER_WORD); }

INLINE void add_tile(float sums[TAPS][WIDTH], const Tile *tile, Sizes sizes) {
    UNROLL for (int i = 0; i < ITEM_H; i++)
        UNROLL for (int j = 0; j < ITEM_W; j++)
            UNROLL for (int k = 0; k < TAPS * WIDTH; k++) {
                const int tap = k / WIDTH, lane = k % WIDTH;
                const int h = i * STEP_H + tap / TAPS_W * TAP_STEP_H, w = j * STEP_W + tap % TAPS_W * TAP_STEP_W;
                const float value = lane_of(tile->source[h][(w + LEAD) / RUN], (w + LEAD) % RUN + lane);
                const float gradient = lane_of(tile->dy[i][j / RUN], j % RUN + lane);
                // A pixel outside dy must not multiply its zero with a NaN that the tap does not read.
                if (is_in_dy(tile, sizes, i, j)) sums[tap][lane] = fma(value, gradient, sums[tap][lane]);
            }
}

KERNEL void depthwise_reduction(global const source_t *restrict dy, global const source_t *restrict source,
                                RESULT_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    local float meeting[ROUND_TAPS * TAP_PITCH];
    uindex_t split = get_group_id(0);
    const index_t first_channel = peel(&split, CEIL_DIV(GROUPS, COLUMNS)) * COLUMNS;
    const index_t channel = first_channel + get_local_id(0) * WIDTH % COLUMNS;
    const index_t end = channel < GROUPS ? BATCH * TILES_H * TILES_W : 0;
    dy += channel * RESULT_STRIDE_C, source += channel / MULTIPLIER * SOURCE_STRIDE_C;

    float sums[TAPS][WIDTH];
    UNROLL for (int i = 0; i < TAPS * WIDTH; i++) sums[i / WIDTH][i % WIDTH] = 0;
    // A tile is read one turn before it is used. Otherwise NVIDIA's assembler saves registers by waiting for each load.
    Tile tile;
    index_t next = split * SLICES + get_local_id(0) * WIDTH / COLUMNS;
    if (next < end) read_tile(&tile, dy, source, sizes, next);
    NO_UNROLL while (next < end) {
        add_tile(sums, &tile, sizes);
        next += SPLITS * SLICES;
        if (next < end) read_tile(&tile, dy, source, sizes, next);
    }
    finish_group(result, sizes, meeting, sums, first_channel, split);
}
