// Forward and backward-data on a CPU, with the channels last: a tile's rows are pixels, and its vectors filters.
//
// A work-item computes BLOCK_M pixels for BLOCK_N filters. Either the panels of packed weights or the rows stay in the
// second-level cache. The rows are read where they lie, and a tap in the padding reads `zeros`. STAGED copies one
// tile's patches first instead, which converts their type and gives small groups a long loop. For very few filters the
// vectors run along the channels instead, and a panel is TILE_VECTORS filters.
//
// Needs BLOCK_M a multiple of TILE_M, and BLOCK_N of PANEL. Unless STAGED, DOT must divide the channels.
{% from "cpu/partial_vectors.cl" import finishers, readers with context %}
{% set zeros_parameter = "global const source_t *restrict zeros, " if PADDED else "" %}
{% from "cpu/register_tile.cl" import register_tile with context %}
{% include "cpu/cores.cl" %}
{{ register_tile(arithmetic, "" if STAGED else "global", "global") }}
{{ finishers("finish_vector", early_epilogue, WIDTH, true) }}
{% include "cpu/late_activation.cl" %}

#define FOR_EACH_ROW_OF_TAPS(tap_d, tap_h) \
    NO_UNROLL for (index_t tap_d = 0; tap_d < TAPS_D; tap_d++) \
        NO_UNROLL for (index_t tap_h = 0; tap_h < TAPS_H; tap_h++)

// Asks for the results that lie a tile below the pixel's.
INLINE void ask_for_results(Result result, Sizes sizes, index_t offset) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        if (v * WIDTH % LINE(result.out) == 0)
            PREFETCH(result.out + offset + TILE_M * RESULT_STRIDE_W * PHASES_W + v * WIDTH);
}

{% if STAGED %}
{% set COPY = WIDTH if arithmetic.word_elements == 1 else 16 %}
typedef {{ c_type(arithmetic.source) }} __attribute__((may_alias)) staged_t;
{{ readers("read", source_dtype, arithmetic.source, COPY) }}
#define COPY {{ COPY }}
#define PITCH (PATCH_WORDS + COPY)

// Both work in whole vectors, and so may write past `count`.
INLINE void copy_run(staged_t *to, global const source_t *source, Sizes sizes, index_t offset, index_t count) {
    if (offset + count + COPY <= SOURCE_ELEMENTS)
        for (index_t i = 0; i < count; i += COPY) vstore{{ COPY }}(read(source + offset + i), 0, to + i);
    else
        NO_UNROLL for (index_t i = 0; i < count; i++) to[i] = read_one(source + offset + i);
}

INLINE void zero_run(staged_t *to, index_t count) {
    for (index_t i = 0; i < count; i += COPY) vstore{{ COPY }}(({{ c_type(arithmetic.source, COPY) }})(0), 0, to + i);
}

INLINE void stage_patch(staged_t *to, global const source_t *source, Sizes sizes, index_t group, Pixel pixel) {
    const bool in_one_run = GROUPS == 1 && TAP_STEP_W == 1 && pixel.w >= 0 && pixel.w + TAPS_W <= SOURCE_W;
    FOR_EACH_ROW_OF_TAPS(tap_d, tap_h) {
        const index_t d = wrap(pixel.d + tap_d * TAP_STEP_D, SOURCE_D),
                      h = wrap(pixel.h + tap_h * TAP_STEP_H, SOURCE_H);
        if (in_one_run && in_source(sizes, d, h, 0))
            copy_run(to, source, sizes, source_offset(sizes, pixel.n, d, h, pixel.w), TAPS_W * CHANNELS);
        else
            NO_UNROLL for (index_t tap_w = 0; tap_w < TAPS_W; tap_w++) {
                const index_t w = wrap(pixel.w + tap_w * TAP_STEP_W, SOURCE_W);
                if (in_source(sizes, d, h, w))
                    copy_run(to + tap_w * CHANNELS, source, sizes,
                             source_offset(sizes, pixel.n, d, h, w) + group * CHANNELS, CHANNELS);
                else
                    zero_run(to + tap_w * CHANNELS, CHANNELS);
            }
        to += TAPS_W * CHANNELS;
    }
    if (DOT > 1) zero_run(to, DOT);
}

INLINE void multiply(acc_v accumulators[TILE_M][TILE_VECTORS], const word_t *patches, global const word_t *panel,
                     Sizes sizes) {
    const any_word_t *rows[TILE_M];
    UNROLL for (int m = 0; m < TILE_M; m++) rows[m] = patches + m * PITCH;
    accumulate(accumulators, rows, panel, CEIL_DIV(TAPS_D * TAPS_H * TAPS_W * CHANNELS, DOT));
}
{% elif PACED %}
// For one tap and no padding. A whole tile's results, asked for at once, would hold up the loop's own loads.
INLINE void multiply_paced(acc_v accumulators[TILE_M][TILE_VECTORS], global const source_t *source, const Pixel *pixels,
                           global const word_t *panel, Result result, index_t channel, Sizes sizes) {
    global const any_word_t *rows[TILE_M];
    UNROLL for (int m = 0; m < TILE_M; m++) rows[m] = (global const any_word_t *)(source + pixels[m].source);
    const long words = CHANNELS / DOT, share = words / TILE_M & -4;
    NO_UNROLL for (int m = 0; m < TILE_M; m++) {
        ask_for_results(result, sizes, pixels[0].result + m * RESULT_STRIDE_W * PHASES_W + channel);
        accumulate_between(accumulators, rows, panel, m * share, (m + 1) * share);
    }
    NO_UNROLL for (long k = TILE_M * share; k < words; k++) accumulate_word(accumulators, rows, panel, k);
}
{% else %}
// For a tile that reaches no padding. Taps that are neighbours in memory make one run.
INLINE void multiply_inside(acc_v accumulators[TILE_M][TILE_VECTORS], global const source_t *source,
                            const Pixel *pixels, global const word_t *panel, Sizes sizes) {
    const index_t run = GROUPS == 1 && TAP_STEP_W == 1 ? TAPS_W : 1;
    FOR_EACH_ROW_OF_TAPS(tap_d, tap_h)
        NO_UNROLL for (index_t tap_w = 0; tap_w < TAPS_W; tap_w += run) {
            global const source_t *tap =
                source + source_offset(sizes, 0, tap_d * TAP_STEP_D, tap_h * TAP_STEP_H, tap_w * TAP_STEP_W);
            global const any_word_t *rows[TILE_M];
            UNROLL for (int m = 0; m < TILE_M; m++) rows[m] = (global const any_word_t *)(tap + pixels[m].source);
            accumulate(accumulators, rows, panel, run * CHANNELS / DOT);
            panel += run * CHANNELS / DOT * PANEL;
        }
}

INLINE void multiply_at_border(acc_v accumulators[TILE_M][TILE_VECTORS], global const source_t *source,
                               global const source_t *zeros,
                               const Pixel *pixels, global const word_t *panel, Sizes sizes) {
    FOR_EACH_ROW_OF_TAPS(tap_d, tap_h)
        NO_UNROLL for (index_t tap_w = 0; tap_w < TAPS_W; tap_w++) {
            global const any_word_t *rows[TILE_M];
            UNROLL for (int m = 0; m < TILE_M; m++) {
                const index_t d = wrap(pixels[m].d + tap_d * TAP_STEP_D, SOURCE_D),
                              h = wrap(pixels[m].h + tap_h * TAP_STEP_H, SOURCE_H);
                const index_t w = wrap(pixels[m].w + tap_w * TAP_STEP_W, SOURCE_W);
                rows[m] = (global const any_word_t *)(in_source(sizes, d, h, w)
                                                      ? source + source_offset(sizes, pixels[m].n, d, h, w) : zeros);
            }
            NO_UNROLL for (long k = 0; k < CHANNELS / DOT; k++) accumulate_word(accumulators, rows, panel, k);
            panel += CHANNELS / DOT * PANEL;
        }
}
{% endif %}

INLINE acc_t sum_of_lanes(acc_v lanes_{{ WIDTH }}) {
{% for count in (8, 4, 2, 1) if count < WIDTH %}
    const {{ c_type(epilogue.accumulator, count) }} lanes_{{ count }} =
        lanes_{{ 2 * count }}.lo + lanes_{{ 2 * count }}.hi;
{% endfor %}
    return lanes_1;
}

INLINE void store_tile(Result result, Sizes sizes, const Pixel *pixels, index_t channel, index_t filters,
                       acc_v accumulators[TILE_M][TILE_VECTORS]) {
{% if arithmetic.lanes > 1 %}
    acc_t totals[TILE_M][PANEL];
    FOR_EACH_ACCUMULATOR(m, v) totals[m][v] = sum_of_lanes(accumulators[m][v]);
    NO_UNROLL for (int m = 0; m < TILE_M; m++)
        NO_UNROLL for (int n = 0; pixels[m].exists && n < min(filters, (index_t)PANEL); n++)
            finish(result, pixels[m].result + channel + n, channel + n, totals[m][n]);
{% else %}
{% if early_epilogue.is_brief %}
    if (FILTERS % PANEL == 0 || filters >= PANEL) {
        FOR_EACH_ACCUMULATOR(m, v)
            if (pixels[m].exists)
                finish_vector(result, pixels[m].result + channel + v * WIDTH, channel + v * WIDTH, accumulators[m][v]);
        return;
    }
{% endif %}
    acc_t spilled[TILE_M][PANEL];
    FOR_EACH_ACCUMULATOR(m, v) vstore{{ WIDTH }}(accumulators[m][v], v, spilled[m]);
    NO_UNROLL for (int m = 0; m < TILE_M; m++)
        NO_UNROLL for (int n = 0; pixels[m].exists && n < min(filters, (index_t)PANEL); n += WIDTH)
            finish_vector_some(result, pixels[m].result + channel + n, channel + n, spilled[m] + n, filters - n);
{% endif %}
}

OUT_OF_LINE void compute_item(global const source_t *restrict source, global const word_t *restrict packed,
                              {{ zeros_parameter }}Result result, long item, Sizes sizes) {
    uindex_t id = item;
    // Phases differ in their work, and a runtime gives each core a run of neighbours.
    sizes.phase = peel(&id, PHASES);
    const index_t first_filter = peel(&id, CEIL_DIV(FILTERS, BLOCK_N)) * BLOCK_N, group = peel(&id, GROUPS);
    const index_t end_filter = min(first_filter + BLOCK_N, FILTERS),
                  end_pixel = min(((index_t)id + 1) * BLOCK_M, PIXELS);
    packed += (sizes.phase * GROUPS + group) * CEIL_DIV(FILTERS, PANEL) * PANEL * PATCH_WORDS;

    Position next = position_of(sizes, id * BLOCK_M);
    NO_UNROLL for (index_t first = id * BLOCK_M; first < end_pixel; first += TILE_M) {
        Pixel pixels[TILE_M];
        bool inside = true;
        if (next.w + TILE_M < COUNT_W && first + TILE_M <= end_pixel) {
            UNROLL for (int m = 0; m < TILE_M; m++) pixels[m] = pixel_at(sizes, next), next.w++;
            inside = is_inside(sizes, pixels[0]) & is_inside(sizes, pixels[TILE_M - 1]);
        } else {
            // Past the end, the last pixel is computed again and not stored.
            UNROLL for (int m = 0; m < TILE_M; m++) {
                pixels[m] = pixel_at(sizes, next);
                pixels[m].exists &= first + m < end_pixel;
                inside &= is_inside(sizes, pixels[m]);
                if (first + m + 1 < end_pixel) advance(&next, sizes);
            }
        }
{% if STAGED %}
        word_t patches[TILE_M * PITCH] ALIGNED(64);
        NO_UNROLL for (int m = 0; m < TILE_M; m++)
            stage_patch((staged_t *)(patches + m * PITCH), source, sizes, group, pixels[m]);
{% endif %}
        NO_UNROLL for (index_t filter = first_filter; filter < end_filter; filter += PANEL) {
            acc_v accumulators[TILE_M][TILE_VECTORS];
            FOR_EACH_ACCUMULATOR(m, v) accumulators[m][v] = 0;
{% if ASKS_FOR_RESULTS and not PACED %}
            UNROLL for (int m = 0; m < TILE_M; m++)
                ask_for_results(result, sizes, pixels[m].result + group * FILTERS + filter);
{% endif %}
{% if ASKS_FOR_SOURCE %}
            // Asks for a share of the source that comes next.
            const index_t share = CEIL_DIV(CEIL_DIV(CHANNELS, LINE(source)), BLOCK_N / PANEL) * LINE(source),
                          from = (filter - first_filter) / PANEL * share;
            for (index_t c = from; c < min(from + share, CHANNELS); c += LINE(source))
                UNROLL for (int m = 0; m < TILE_M; m++)
                    PREFETCH(source + source_offset(sizes, pixels[m].n, pixels[m].d,
                                                    pixels[m].h + (TAPS_H - 1) * TAP_STEP_H,
                                                    pixels[m].w + TILE_M * STEP_W) + group * CHANNELS + c);
{% endif %}
{% if STAGED %}
            multiply(accumulators, patches, packed + filter * PATCH_WORDS, sizes);
{% elif PACED %}
            multiply_paced(accumulators, source + group * CHANNELS, pixels, packed + filter * PATCH_WORDS, result,
                           group * FILTERS + filter, sizes);
{% else %}
            if (inside || !PADDED)
                multiply_inside(accumulators, source + group * CHANNELS, pixels, packed + filter * PATCH_WORDS, sizes);
            else
                multiply_at_border(accumulators, source + group * CHANNELS, {{ "zeros" if PADDED else "0" }}, pixels,
                                   packed + filter * PATCH_WORDS, sizes);
{% endif %}
            store_tile(result, sizes, pixels, group * FILTERS + filter, FILTERS - filter, accumulators);
        }
{% if early_epilogue != epilogue %}
        // Without phases, the pixels of a tile follow each other in the result.
        const index_t runs = PHASES == 1 ? min(end_pixel - first, (index_t)TILE_M) : 1;
        UNROLL for (int m = 0; m < TILE_M; m++)
            if (PHASES == 1 ? m == 0 : pixels[m].exists)
                activate_runs(result, result.out + pixels[m].result + group * FILTERS + first_filter,
                              end_filter - first_filter, runs, GROUPS * FILTERS);
{% endif %}
    }
}

KERNEL void direct_channels_last(global const source_t *restrict source, global const word_t *restrict packed,
                                 {{ zeros_parameter }}RESULT_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    compute_item(source, packed, {{ "zeros, " if PADDED else "" }}result, get_group_id(0), sizes);
}
