// Forward and backward-data on a CPU, with the channels first: a tile's rows are filters, and its vectors pixels.
//
// A work-item copies the patches of BLOCK_N pixels into panels that stay in the second-level cache, and multiplies
// BLOCK_M filters with them. The weights are rows of PATCH_WORDS, in the order (channel, tap) or, if TAPS_FIRST,
// (tap, channel). The pixels of all images form one line, so small images waste no lanes.
//
// Needs BLOCK_M a multiple of TILE_M, and BLOCK_N of PANEL. A DOT above 1 needs TAPS_FIRST, and divides the channels.
{% from "common/epilogue.cl" import finisher with context %}
{% from "cpu/partial_vectors.cl" import readers with context %}
{% from "cpu/register_tile.cl" import register_tile with context %}
{% include "cpu/cores.cl" %}
{{ register_tile(arithmetic, "global", "", source_in_rows=false) }}
{{ finisher("finish_vector", early_epilogue, WIDTH) }}
{% include "cpu/late_activation.cl" %}
{{ readers("read", source_dtype, arithmetic.source, WIDTH) }}
{% set mask_type = "long" if size_of(arithmetic.word) == 8 else "int" %}
typedef {{ mask_type }}{{ WIDTH }} __attribute__((may_alias)) mask_v;
typedef long{{ WIDTH }} index_v;

#define STREAMS 16
#define LANES(array) vload{{ WIDTH }}(0, array)
#define AS_MASK as_{{ mask_type }}{{ WIDTH }}

// The pixels of one vector. Those whose source elements are evenly spaced form a piece, which one load reads.
typedef struct {
    index_t source[WIDTH], at[3][WIDTH], result[WIDTH], piece_of[WIDTH], piece_start[WIDTH];
    int pieces;
    // Whether the results all exist, side by side. The `result` of one that does not is -1.
    bool whole;
    // Whether they are one piece, and no load under any tap leaves its row.
    bool clear;
} ALIGNED(64) Lanes;

// Takes the next WIDTH pixels, of which `count` are left.
INLINE void locate_lanes(Lanes *lanes, Sizes sizes, Position *next, index_t count) {
    const index_v numbers = (index_v)({{ range(WIDTH) | join(", ") }});
    const Pixel head = pixel_at(sizes, *next);
    if (PHASES == 1 && next->w + WIDTH < COUNT_W) {
        vstore{{ WIDTH }}(head.source + numbers * STEP_W, 0, lanes->source),
            vstore{{ WIDTH }}(head.result + numbers, 0, lanes->result);
        vstore{{ WIDTH }}((index_v)(head.d), 0, lanes->at[0]), vstore{{ WIDTH }}((index_v)(head.h), 0, lanes->at[1]);
        vstore{{ WIDTH }}(head.w + numbers * STEP_W, 0, lanes->at[2]),
            vstore{{ WIDTH }}((index_v)(0), 0, lanes->piece_of);
        lanes->piece_start[0] = head.source, lanes->pieces = 1, lanes->whole = true;
        next->w += WIDTH;
        lanes->clear = is_inside(sizes, head) && is_inside(sizes, pixel_at(sizes, *next));
        return;
    }
    lanes->pieces = 0, lanes->whole = true, lanes->clear = false, lanes->piece_start[0] = 0;
    NO_UNROLL for (int lane = 0; lane < WIDTH; lane++) {
        const Pixel pixel = pixel_at(sizes, *next);
        lanes->source[lane] = pixel.source;
        lanes->at[0][lane] = pixel.d, lanes->at[1][lane] = pixel.h, lanes->at[2][lane] = pixel.w;
        lanes->result[lane] = lane < count && pixel.exists ? pixel.result : -1;
        lanes->whole &= lanes->result[lane] == head.result + lane;
        const index_t piece_start = pixel.source - lane * STEP_W;
        if (lane < count && (lane == 0 || piece_start != lanes->piece_start[lanes->pieces - 1]))
            lanes->piece_start[lanes->pieces++] = piece_start;
        lanes->piece_of[lane] = lane < count ? lanes->pieces - 1 : -1;
        if (lane + 1 < count) advance(next, sizes);
    }
}

{# A statement: adds the next channels to a `word` that holds the first in its low bits. #}
{% macro join_channels(type, word, channel) -%}
{% if arithmetic.word_elements > 1 -%}
UNROLL for (int i = 1; i < DOT; i++)
    {{ word }} = {{ word }} & ({{ type }})((1u << i * 32 / DOT) - 1) | {{ channel }} << i * 32 / DOT;
{%- endif %}
{%- endmacro %}
// Elements that are LANE_STEP apart, each in the low bits of a word.
INLINE word_v read_spaced(global const source_t *p) {
{% if LANE_STEP == 1 %}
    const {{ c_type(arithmetic.source, WIDTH) }} loaded = read(p);
{% elif LANE_STEP == 2 %}
    const {{ c_type(arithmetic.source, WIDTH) }} loaded =
        ({{ c_type(arithmetic.source, WIDTH) }})(read(p).even, read(p + WIDTH).even);
{% else %}
    const {{ c_type(arithmetic.source, WIDTH) }} loaded =
        ({{ c_type(arithmetic.source, WIDTH) }})({{ listed("read_one(p + # * (long)LANE_STEP)", range(WIDTH)) }});
{% endif %}
    return convert_{{ c_type(arithmetic.word, WIDTH) }}(loaded);
}

// The slow way, for a load that would leave the tensor, or padding that is not zeros.
OUT_OF_LINE void stage_each(word_t *to, global const source_t *source, Sizes sizes, const Lanes *lanes, index_t plane,
                            const index_t *reach) {
    NO_UNROLL for (int lane = 0; lane < WIDTH; lane++) {
        const index_t at[3] = { lanes->at[0][lane], lanes->at[1][lane], lanes->at[2][lane] };
        const index_t d = wrap(at[0] + reach[0], SOURCE_D), h = wrap(at[1] + reach[1], SOURCE_H),
                      w = wrap(at[2] + reach[2], SOURCE_W);
        global const source_t *p =
            source + plane + lanes->source[lane] + source_offset(sizes, 0, d - at[0], h - at[1], w - at[2]);
        const bool inside = in_source(sizes, d, h, w);
        word_t word = read_one_if(p, inside);
        {{ join_channels("word_t", "word", "(word_t)read_one_if(p + i * SOURCE_STRIDE_C, inside)") }}
        to[lane] = word;
    }
}

INLINE mask_v read_words(global const source_t *p, Sizes sizes) {
    word_v word = read_spaced(p);
    {{ join_channels("word_v", "word", "read_spaced(p + i * SOURCE_STRIDE_C)") }}
    return AS_MASK(word);
}

// Copies `count` channels of one vector under one tap, piece by piece, and masks the lanes in the padding.
INLINE void stage_at_border(mask_v *to, long to_step, global const source_t *source, Sizes sizes, const Lanes *lanes,
                            index_t plane, index_t count, const index_t *reach) {
    mask_v inside = -1;
{% for axis in padded_axes %}
    const index_v at_{{ axis }} = LANES(lanes->at[{{ "DHW".index(axis) }}]) + reach[{{ "DHW".index(axis) }}];
    inside &= convert_{{ mask_type }}{{ WIDTH }}(
        at_{{ axis }} >= (index_v)(0) & at_{{ axis }} < (index_v)(SOURCE_{{ axis }}));
{% endfor %}
    const index_t first = plane + source_offset(sizes, 0, reach[0], reach[1], reach[2]);
    bool is_safe = {{ "true" if padding_mode == "zeros" else "all(inside)" }};
    NO_UNROLL for (int piece = 0; is_safe && (piece == 0 || piece < lanes->pieces); piece++) {
        const index_t start = first + lanes->piece_start[piece];
        is_safe = start >= 0 && start + (count - 1) * SOURCE_STRIDE_C + (long)WIDTH * LANE_STEP <= SOURCE_ELEMENTS;
        const mask_v mask = inside & convert_{{ mask_type }}{{ WIDTH }}(LANES(lanes->piece_of) == (index_v)(piece));
        global const source_t *p = source + start;
        if (is_safe && piece == 0)
            NO_UNROLL for (long i = 0; i < count / DOT; i++)
                to[i * to_step] = read_words(p + i * DOT * SOURCE_STRIDE_C, sizes) & mask;
        else if (is_safe)
            NO_UNROLL for (long i = 0; i < count / DOT; i++)
                to[i * to_step] |= read_words(p + i * DOT * SOURCE_STRIDE_C, sizes) & mask;
    }
    NO_UNROLL for (index_t i = 0; !is_safe && i < count / DOT; i++)
        stage_each((word_t *)(to + i * to_step), source, sizes, lanes, plane + i * DOT * SOURCE_STRIDE_C, reach);
}

INLINE void stage(mask_v *panels, global const source_t *source, Sizes sizes, const Lanes *lanes, int vectors,
                  index_t group) {
    const index_t taps = TAPS_D * TAPS_H * TAPS_W, to_step = (TAPS_FIRST ? 1 : taps) * TILE_VECTORS;
    // A few channels at a time: enough to share the work of each vector, few enough for the prefetcher to follow.
    NO_UNROLL for (index_t first = 0; first < CHANNELS; first += STREAMS)
        NO_UNROLL for (int v = 0; v < vectors; v++) {
            const index_t plane = (group * CHANNELS + first) * SOURCE_STRIDE_C,
                          count = min((index_t)STREAMS, CHANNELS - first);
            mask_v *to = panels + (v / TILE_VECTORS * PATCH_WORDS + (TAPS_FIRST ? first / DOT : first * taps))
                * TILE_VECTORS + v % TILE_VECTORS;
            NO_UNROLL for (index_t tap_d = 0; tap_d < TAPS_D; tap_d++)
                NO_UNROLL for (index_t tap_h = 0; tap_h < TAPS_H; tap_h++)
                    NO_UNROLL for (index_t tap_w = 0; tap_w < TAPS_W;
                                   tap_w++, to += (TAPS_FIRST ? CHANNELS / DOT : 1) * TILE_VECTORS) {
                        const index_t reach[3] = { tap_d * TAP_STEP_D, tap_h * TAP_STEP_H, tap_w * TAP_STEP_W };
                        if (lanes[v].clear) {
                            global const source_t *p = source + plane + lanes[v].piece_start[0]
                                + source_offset(sizes, 0, reach[0], reach[1], reach[2]);
                            _Pragma("unroll 4") for (long i = 0; i < count / DOT; i++)
                                to[i * to_step] = read_words(p + i * DOT * SOURCE_STRIDE_C, sizes);
                        } else {
                            stage_at_border(to, to_step, source, sizes, lanes + v, plane, count, reach);
                        }
                    }
        }
}

INLINE void store_tile(Result result, Sizes sizes, const Lanes *lanes, index_t channel, index_t filters,
                       acc_v accumulators[TILE_M][TILE_VECTORS]) {
{% if early_epilogue.is_brief %}
    bool whole = filters >= TILE_M;
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) whole &= lanes[v].whole;
    if (whole) {
        FOR_EACH_ACCUMULATOR(m, v)
            finish_vector(result, lanes[v].result[0] + (channel + m) * RESULT_STRIDE_C, channel + m,
                          accumulators[m][v]);
        return;
    }
{% endif %}
    acc_t spilled[TILE_M][PANEL];
    FOR_EACH_ACCUMULATOR(m, v) vstore{{ WIDTH }}(accumulators[m][v], v, spilled[m]);
    NO_UNROLL for (int m = 0; m < min(filters, (index_t)TILE_M); m++)
        NO_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const index_t plane = (channel + m) * RESULT_STRIDE_C;
            if (lanes[v].whole)
                finish_vector(result, plane + lanes[v].result[0], channel + m, vload{{ WIDTH }}(v, spilled[m]));
            else
                NO_UNROLL for (int lane = 0; lane < WIDTH; lane++)
                    if (lanes[v].result[lane] >= 0)
                        finish(result, plane + lanes[v].result[lane], channel + m, spilled[m][v * WIDTH + lane]);
        }
}

// Apart from the staging, whose vectors would otherwise push accumulators out of the registers.
OUT_OF_LINE void compute_tile(Result result, Sizes sizes, global const any_word_t *restrict weights,
                              const word_t *restrict panel, const Lanes *lanes, index_t channel, index_t filters) {
    // Past the end, the last filter is computed again and not stored.
    global const any_word_t *rows[TILE_M];
    UNROLL for (int m = 0; m < TILE_M; m++) rows[m] = weights + min((index_t)m, filters - 1) * PATCH_WORDS;
    acc_v accumulators[TILE_M][TILE_VECTORS];
    FOR_EACH_ACCUMULATOR(m, v) accumulators[m][v] = 0;
    accumulate(accumulators, rows, panel, TAPS_D * TAPS_H * TAPS_W * CHANNELS / DOT);
    store_tile(result, sizes, lanes, channel, filters, accumulators);
}

OUT_OF_LINE void compute_item(global const source_t *restrict source, global const any_word_t *restrict weights,
                              Result result, long item, Sizes sizes) {
    uindex_t id = item;
    sizes.phase = peel(&id, PHASES);
    const index_t first_filter = peel(&id, CEIL_DIV(FILTERS, BLOCK_M)) * BLOCK_M;
    const index_t first_pixel = peel(&id, CEIL_DIV(PIXELS, BLOCK_N)) * BLOCK_N, group = id;
    const int vectors = CEIL_DIV(min(PIXELS - first_pixel, BLOCK_N), PANEL) * TILE_VECTORS;
    weights += (sizes.phase * GROUPS + group) * FILTERS * PATCH_WORDS;

    Lanes lanes[MOST_VECTORS];
    mask_v panels[MOST_VECTORS * PATCH_WORDS];
    Position next = position_of(sizes, first_pixel);
    NO_UNROLL for (int v = 0; v < vectors; v++) locate_lanes(lanes + v, sizes, &next, PIXELS - first_pixel - v * WIDTH);
    stage(panels, source, sizes, lanes, vectors, group);

    NO_UNROLL for (index_t filter = first_filter; filter < min(first_filter + BLOCK_M, FILTERS); filter += TILE_M) {
        NO_UNROLL for (int v = 0; v < vectors; v += TILE_VECTORS) {
{% if PREFETCHES %}
            // Asks for the results of the next rows, and for a share of the source that comes next.
            FOR_EACH_ACCUMULATOR(m, i)
                if (i * WIDTH % LINE(result.out) == 0)
                    PREFETCH(result.out + lanes[v + i].result[0]
                             + (group * FILTERS + filter + TILE_M + m) * RESULT_STRIDE_C);
            const index_t share = CEIL_DIV(CHANNELS, BLOCK_M / TILE_M), from = (filter - first_filter) / TILE_M * share;
            for (index_t c = from; c < min(from + share, CHANNELS); c++)
                UNROLL for (int i = 0; i < PANEL * min(LANE_STEP, 2); i += LINE(source))
                    PREFETCH(source + (group * CHANNELS + c) * SOURCE_STRIDE_C + lanes[v].source[0]
                             + BLOCK_N * LANE_STEP + i);
{% endif %}
            compute_tile(result, sizes, weights + filter * PATCH_WORDS, (const word_t *)(panels + v * PATCH_WORDS),
                         lanes + v, group * FILTERS + filter, FILTERS - filter);
        }
{% if early_epilogue != epilogue %}
        // There are no phases, so in each image the item's pixels are one run.
        const index_t plane = COUNT_D * COUNT_H * COUNT_W, end = min(first_pixel + BLOCK_N, PIXELS);
        NO_UNROLL for (index_t n = first_pixel / plane; n * plane < end; n++) {
            const index_t from = max(first_pixel - n * plane, (index_t)0);
            const index_t first = n * RESULT_STRIDE_N + (group * FILTERS + filter) * RESULT_STRIDE_C + from;
            activate_runs(result, result.out + first, min(end - n * plane, plane) - from,
                          min(FILTERS - filter, (index_t)TILE_M), RESULT_STRIDE_C);
        }
{% endif %}
    }
}

KERNEL void direct_channels_first(global const source_t *restrict source, global const any_word_t *restrict weights,
                                  RESULT_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    compute_item(source, weights, result, get_group_id(0), sizes);
}
