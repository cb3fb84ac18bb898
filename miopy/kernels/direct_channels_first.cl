// Forward and backward-data on a CPU, with the channels first: a tile's rows are filters, and its vectors pixels.
//
// A work-item copies the patches of BLOCK_N pixels into panels that stay in the second-level cache, and multiplies
// BLOCK_M filters with them. The weights are rows of PATCH_WORDS, in the order (channel, tap) or, if TAPS_FIRST,
// (tap, channel). The pixels of all images form one line, so small images waste no lanes.
//
// Needs BLOCK_M a multiple of TILE_M, and BLOCK_N of PANEL. A DOT above 1 needs TAPS_FIRST, and divides the channels.
{% from "epilogue.cl" import finisher with context %}
{% from "partial_vectors.cl" import readers with context %}
{% from "register_tile.cl" import register_tile with context %}
{% include "cpu_sweep.cl" %}
{{ register_tile(arithmetic, "global", "", source_in_rows=false) }}
{{ finisher("finish_vector", epilogue, WIDTH) }}
{{ readers("read", source_dtype, arithmetic.source, WIDTH) }}
{% set mask_type = "long" if size_of(arithmetic.word) == 8 else "int" %}
typedef {{ mask_type }}{{ WIDTH }} mask_v;
typedef {{ "long" if launch.wide else "int" }}{{ WIDTH }} index_v;

#define LANES(array) vload{{ WIDTH }}(0, array)
#define AS_MASK as_{{ mask_type }}{{ WIDTH }}

// The pixels of one vector. Those whose source cells are evenly spaced form a piece, which one load reads.
typedef struct {
    index_t source[WIDTH], at[3][WIDTH], result[WIDTH], piece_of[WIDTH], piece_start[WIDTH];
    int pieces;
    // Whether the results all exist, side by side. The `result` of one that does not is -1.
    bool whole;
} ALIGNED(64) Lanes;

// Takes the next WIDTH pixels, of which `count` are left.
INLINE void locate_lanes(Lanes *lanes, Sizes sizes, Position *next, index_t count) {
    const index_v numbers = (index_v)({{ range(WIDTH) | join(", ") }});
    const Pixel head = pixel_at(sizes, *next);
    if (PHASES == 1 && next->w + WIDTH < COUNT_W) {
        vstore{{ WIDTH }}(head.source + numbers * STEP_W, 0, lanes->source), vstore{{ WIDTH }}(head.result + numbers, 0, lanes->result);
        vstore{{ WIDTH }}((index_v)(head.d), 0, lanes->at[0]), vstore{{ WIDTH }}((index_v)(head.h), 0, lanes->at[1]);
        vstore{{ WIDTH }}(head.w + numbers * STEP_W, 0, lanes->at[2]), vstore{{ WIDTH }}((index_v)(0), 0, lanes->piece_of);
        lanes->piece_start[0] = head.source, lanes->pieces = 1, lanes->whole = true;
        next->w += WIDTH;
        return;
    }
    lanes->pieces = 0, lanes->whole = true, lanes->piece_start[0] = 0;
    NO_UNROLL for (int lane = 0; lane < WIDTH; lane++) {
        const Pixel pixel = pixel_at(sizes, *next);
        lanes->source[lane] = pixel.source;
        lanes->at[0][lane] = pixel.d, lanes->at[1][lane] = pixel.h, lanes->at[2][lane] = pixel.w;
        lanes->result[lane] = lane < count && pixel.exists ? pixel.result : -1;
        lanes->whole &= lanes->result[lane] == head.result + lane;
        const index_t piece_start = pixel.source - lane * LANE_STEP;
        if (lane < count && (lane == 0 || piece_start != lanes->piece_start[lanes->pieces - 1])) lanes->piece_start[lanes->pieces++] = piece_start;
        lanes->piece_of[lane] = lane < count ? lanes->pieces - 1 : -1;
        if (lane + 1 < count) advance(next, sizes);
    }
}

// Elements that are LANE_STEP apart, each in the low bits of a word.
INLINE word_v read_spaced(global const source_t *p) {
{% if LANE_STEP == 1 %}
    const {{ c_type(arithmetic.source, WIDTH) }} elements = read(p);
{% elif LANE_STEP == 2 %}
    const {{ c_type(arithmetic.source, WIDTH) }} elements = ({{ c_type(arithmetic.source, WIDTH) }})(read(p).even, read(p + WIDTH).even);
{% else %}
    const {{ c_type(arithmetic.source, WIDTH) }} elements = ({{ c_type(arithmetic.source, WIDTH) }})({% for lane in range(WIDTH) %}read_one(p + {{ lane }} * (long)LANE_STEP){{ "" if loop.last else ", " }}{% endfor %});
{% endif %}
    return convert_{{ c_type(arithmetic.word, WIDTH) }}(elements);
}

// The slow way, for a load that would leave the tensor, or padding that is not zeros.
RARELY void read_each(word_t *words, global const source_t *source, Sizes sizes, const Lanes *lanes, index_t plane, const index_t *reach) {
    NO_UNROLL for (int lane = 0; lane < WIDTH; lane++) {
        const index_t at[3] = { lanes->at[0][lane], lanes->at[1][lane], lanes->at[2][lane] };
        const index_t d = wrap(at[0] + reach[0], SOURCE_D), h = wrap(at[1] + reach[1], SOURCE_H), w = wrap(at[2] + reach[2], SOURCE_W);
        words[lane] = read_one_if(source + plane + lanes->source[lane] + source_offset(sizes, 0, d - at[0], h - at[1], w - at[2]), in_source(sizes, d, h, w));
    }
}

// One channel's cells under one tap. `inside` masks the lanes that are not in the padding.
INLINE word_v read_lanes(global const source_t *source, Sizes sizes, const Lanes *lanes, index_t plane, const index_t *reach, index_t shift, mask_v inside) {
    mask_v bits = 0;
    bool is_safe = {{ "true" if padding_mode == "zeros" else "all(inside)" }};
    NO_UNROLL for (int piece = 0; is_safe && piece < lanes->pieces; piece++) {
        const index_t offset = plane + shift + lanes->piece_start[piece];
        is_safe = offset >= 0 && offset + (long)WIDTH * LANE_STEP <= SOURCE_ELEMENTS;
        if (is_safe) bits |= AS_MASK(read_spaced(source + offset)) & convert_{{ mask_type }}{{ WIDTH }}(LANES(lanes->piece_of) == (index_v)(piece));
    }
    if (is_safe) return as_{{ c_type(arithmetic.word, WIDTH) }}(bits & inside);
    word_t words[WIDTH];
    read_each(words, source, sizes, lanes, plane, reach);
    return LANES(words);
}

{# Statements: stores the words of one vector, whose channel `channel` is the expression `cells`. #}
{% macro stage_words(cells) %}
{% if arithmetic.depth == 1 %}
const index_t channel = c;
*to = {{ cells }};
{% else %}
word_v word = 0;
UNROLL for (int channel = c; channel < c + DOT; channel++) word = word >> 32 / DOT | {{ cells }} << 32 - 32 / DOT;
*to = word;
{% endif %}
{% endmacro %}
INLINE void stage(word_v *panels, global const source_t *source, Sizes sizes, const Lanes *lanes, int vectors, index_t group) {
    const index_t taps = TAPS_D * TAPS_H * TAPS_W, first_plane = group * CHANNELS * SOURCE_STRIDE_C;
    NO_UNROLL for (index_t tap = 0; tap < taps; tap++) {
        const index_t reach[3] = { tap / TAPS_W / TAPS_H * TAP_STEP_D, tap / TAPS_W % TAPS_H * TAP_STEP_H, tap % TAPS_W * TAP_STEP_W };
        const index_t shift = source_offset(sizes, 0, reach[0], reach[1], reach[2]);
        // A few channels at a time: enough to share the work of each vector, few enough for the prefetcher to follow.
        NO_UNROLL for (index_t first = 0; first < CHANNELS; first += STREAMS)
            NO_UNROLL for (int v = 0; v < vectors; v++) {
                mask_v inside = -1;
{% for axis in padded_axes %}
                const index_v at_{{ axis }} = LANES(lanes[v].at[{{ "DHW".index(axis) }}]) + reach[{{ "DHW".index(axis) }}];
                inside &= convert_{{ mask_type }}{{ WIDTH }}(at_{{ axis }} >= (index_v)(0) & at_{{ axis }} < (index_v)(SOURCE_{{ axis }}));
{% endfor %}
                const index_t end = min(first + STREAMS, CHANNELS), start = first_plane + shift + lanes[v].piece_start[0];
                word_v *to = panels + (v / TILE_VECTORS * PATCH_WORDS + (TAPS_FIRST ? (tap * CHANNELS + first) / DOT : first * taps + tap)) * TILE_VECTORS + v % TILE_VECTORS;
                const index_t to_step = (TAPS_FIRST ? 1 : taps) * TILE_VECTORS;
                if (lanes[v].pieces == 1 && start + first * SOURCE_STRIDE_C >= 0 && start + (end - 1) * SOURCE_STRIDE_C + (long)WIDTH * LANE_STEP <= SOURCE_ELEMENTS{{ "" if padding_mode == "zeros" else " && all(inside)" }})
                    for (index_t c = first; c < end; c += DOT, to += to_step) {
                        {{ stage_words("as_%s(AS_MASK(read_spaced(source + start + channel * SOURCE_STRIDE_C)) & inside)" % c_type(arithmetic.word, WIDTH)) | indent(24) | trim }}
                    }
                else
                    NO_UNROLL for (index_t c = first; c < end; c += DOT, to += to_step) {
                        {{ stage_words("read_lanes(source, sizes, lanes + v, first_plane + channel * SOURCE_STRIDE_C, reach, shift, inside)") | indent(24) | trim }}
                    }
            }
    }
}

INLINE void store_tile(Result result, Sizes sizes, const Lanes *lanes, index_t channel, index_t filters, sum_v sums[TILE_M][TILE_VECTORS]) {
{% if epilogue.is_brief %}
    bool whole = filters >= TILE_M;
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) whole &= lanes[v].whole;
    if (whole) {
        FOR_EACH_SUM(m, v) finish_vector(result, lanes[v].result[0] + (channel + m) * RESULT_STRIDE_C, channel + m, sums[m][v]);
        return;
    }
{% endif %}
    sum_t spilled[TILE_M][PANEL];
    FOR_EACH_SUM(m, v) vstore{{ WIDTH }}(sums[m][v], v, spilled[m]);
    NO_UNROLL for (int m = 0; m < min(filters, (index_t)TILE_M); m++)
        NO_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            const index_t plane = (channel + m) * RESULT_STRIDE_C;
            if (lanes[v].whole)
                finish_vector(result, plane + lanes[v].result[0], channel + m, vload{{ WIDTH }}(v, spilled[m]));
            else
                NO_UNROLL for (int lane = 0; lane < WIDTH; lane++)
                    if (lanes[v].result[lane] >= 0) finish(result, plane + lanes[v].result[lane], channel + m, spilled[m][v * WIDTH + lane]);
        }
}

KERNEL void direct_channels_first(global const source_t *restrict source, global const any_word_t *restrict weights, RESULT_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    uindex_t id = get_group_id(0);
    const index_t first_filter = peel(&id, CEIL_DIV(FILTERS, BLOCK_M)) * BLOCK_M;
    sizes.phase = peel(&id, PHASES);
    const index_t first_pixel = peel(&id, CEIL_DIV(PIXELS, BLOCK_N)) * BLOCK_N, group = id;
    const int vectors = CEIL_DIV(min(PIXELS - first_pixel, BLOCK_N), PANEL) * TILE_VECTORS;
    weights += (sizes.phase * GROUPS + group) * FILTERS * PATCH_WORDS;

    Lanes lanes[MOST_VECTORS];
    word_v panels[MOST_VECTORS * PATCH_WORDS];
    Position next = position_of(sizes, first_pixel);
    NO_UNROLL for (int v = 0; v < vectors; v++) locate_lanes(lanes + v, sizes, &next, PIXELS - first_pixel - v * WIDTH);
    stage(panels, source, sizes, lanes, vectors, group);

    NO_UNROLL for (index_t filter = first_filter; filter < min(first_filter + BLOCK_M, FILTERS); filter += TILE_M) {
        // Past the end, the last filter is computed again and not stored.
        global const any_word_t *rows[TILE_M];
        UNROLL for (int m = 0; m < TILE_M; m++) rows[m] = weights + min(filter + m, FILTERS - 1) * PATCH_WORDS;
        NO_UNROLL for (int v = 0; v < vectors; v += TILE_VECTORS) {
            sum_v sums[TILE_M][TILE_VECTORS];
            FOR_EACH_SUM(m, i) sums[m][i] = 0;
{% if AHEAD % 2 %}
            FOR_EACH_SUM(m, i) if (i * WIDTH % LINE(result.out) == 0) PREFETCH(result.out + lanes[v + i].result[0] + (group * FILTERS + filter + TILE_M + m) * RESULT_STRIDE_C);
{% endif %}
{% if AHEAD // 2 %}
            const index_t share = CEIL_DIV(CHANNELS, BLOCK_M / TILE_M), from = (filter - first_filter) / TILE_M * share;
            for (index_t c = from; c < min(from + share, CHANNELS); c++)
                UNROLL for (int i = 0; i < PANEL * min(LANE_STEP, 2); i += LINE(source)) PREFETCH(source + (group * CHANNELS + c) * SOURCE_STRIDE_C + lanes[v].source[0] + BLOCK_N * LANE_STEP + i);
{% endif %}
            accumulate(sums, rows, (const word_t *)(panels + v * PATCH_WORDS), TAPS_D * TAPS_H * TAPS_W * CHANNELS / DOT);
            store_tile(result, sizes, lanes + v, group * FILTERS + filter, FILTERS - filter, sums);
        }
    }
}
