// Forward and backward-data in small groups on a CPU, with the channels last, reading the source where it lies.
//
// A work-item takes BLOCK_C channels of SPAN rows of the result. It walks along each, ITEM_W elements at a time and
// through those channels, so that it reads and writes memory nearly in order.
// The weights are [result's channel / WIDTH][tap][channel of the group][WIDTH].
//
// Each GROUP_LANES lanes of a vector are of one group. If those are fewer than WIDTH, they are all its filters, and it
// has as many channels. Needs WIDTH to divide the result's channels and BLOCK_C.
{% from "common/elements.cl" import reader with context %}
{% from "common/epilogue.cl" import finisher with context %}
{% from "cpu/depthwise_slide.cl" import slide with context %}
{% include "cpu/cores.cl" %}
{% include "cpu/depthwise_slide.cl" %}
{{ finisher("finish_vector", early_epilogue, WIDTH, true) }}
{% include "cpu/late_activation.cl" %}
{{ reader("read", source_dtype, epilogue.accumulator, WIDTH) }}
{{ reader("read_one", source_dtype, epilogue.accumulator) }}
{{ reader("read_w", epilogue.accumulator, epilogue.accumulator, WIDTH) }}
#define RESULT_CHANNELS (GROUPS * FILTERS)

{% for shared in range(GROUP_LANES if GROUP_LANES < WIDTH else 1) %}
// For each lane, this channel of its own group.
INLINE acc_v spread_{{ shared }}(global const source_t *p, bool exists) {
{% if GROUP_LANES == WIDTH %}
    return read_one_if(p, exists);
{% else %}
    const acc_v channels = read_if(p, exists);
    return channels.s{% for lane in range(WIDTH) %}{{ "%x" % (lane - lane % GROUP_LANES + shared) }}{% endfor %};
{% endif %}
}

// One row of taps of that channel, the first of which lies on the row's element `w`.
INLINE void add_row_{{ shared }}(acc_v accumulators[ITEM_W], global const source_t *row, global const acc_t *taps,
                       Sizes sizes, index_t w, const bool clear) {
{% set weight = "read_w(taps + %d * W_STRIDE_W)" %}
{% set at = "wrap(w + %d, SOURCE_W)" %}
{% set checked = "spread_" ~ shared ~ "(row + " ~ at ~ " * SOURCE_STRIDE_W, within(" ~ at ~ ", SOURCE_W))" %}
{% for count in tap_counts %}
    if (TAPS_W == {{ count }} && clear) {
        row += w * SOURCE_STRIDE_W;
        {{ slide(count, weight, "spread_" ~ shared ~ "(row + %d * (long)SOURCE_STRIDE_W, true)") | indent(8) | trim }}
    } else if (TAPS_W == {{ count }}) {
        {{ slide(count, weight, checked) | indent(8) | trim }}
    }
{% endfor %}
}

{% endfor %}
// `clear` promises that no element along W lies in the padding or past the result's end.
INLINE void compute_elements(Result result, global const source_t *image, global const acc_t *w, Sizes sizes,
                             Pixel pixel, long first, long end, int count, const bool clear) {
    const Taps deep = taps_reaching(pixel.d, pixel.d, SOURCE_D, TAPS_D, TAP_STEP_D);
    const Taps high = taps_reaching(pixel.h, pixel.h, SOURCE_H, TAPS_H, TAP_STEP_H);
    NO_UNROLL for (long channel = first; channel < end; channel += WIDTH) {
        acc_v accumulators[ITEM_W];
        UNROLL for (int j = 0; j < ITEM_W; j++) accumulators[j] = 0;
{% for shared in range(GROUP_LANES if GROUP_LANES < WIDTH else 1) %}
        NO_UNROLL for (index_t tap_d = deep.begin; tap_d < deep.end; tap_d++)
            NO_UNROLL for (index_t tap_h = high.begin; tap_h < high.end; tap_h++) {
                const index_t d = wrap(pixel.d + tap_d * TAP_STEP_D, SOURCE_D),
                              h = wrap(pixel.h + tap_h * TAP_STEP_H, SOURCE_H);
                global const source_t *row = image + source_offset(sizes, 0, d, h, 0);
                global const acc_t *taps = w + channel * PATCH + W_OFFSET + tap_d * W_STRIDE_D + tap_h * W_STRIDE_H;
{% if GROUP_LANES < WIDTH %}
                add_row_{{ shared }}(accumulators, row + channel, taps + {{ shared }} * WIDTH, sizes, pixel.w, clear);
{% else %}
                row += (ulong)channel / FILTERS * CHANNELS;
                NO_UNROLL for (long c = 0; c < CHANNELS; c++)
                    add_row_0(accumulators, row + c, taps + c * WIDTH, sizes, pixel.w, clear);
{% endif %}
            }
{% endfor %}
{% if AHEAD %}
        // The lines that these elements take in the newest rows of the source, a few elements on; and likewise in the
        // result.
        const long ahead = (AHEAD * ITEM_W * (long)RESULT_CHANNELS + channel * ITEM_W);
        UNROLL for (int r = 0; r < WINDOW_STEP; r++)
            UNROLL for (int i = 0; i < ITEM_W * WINDOW_STEP * WIDTH; i += LINE(image))
                PREFETCH(image + source_offset(sizes, 0, pixel.d, pixel.h + (TAPS_H - 1 - r) * TAP_STEP_H, pixel.w)
                         + ahead * WINDOW_STEP + i);
        UNROLL for (int i = 0; i < ITEM_W * WIDTH; i += LINE(result.out))
            PREFETCH(result.out + pixel.result + ahead + i);
{% endif %}
        {{ "UNROLL" if early_epilogue.is_brief else "NO_UNROLL" }} for (int j = 0; j < ITEM_W; j++)
            if (clear || j < count)
                finish_vector(result, pixel.result + channel + j * (long)PHASES_W * RESULT_STRIDE_W, channel,
                              accumulators[j]);
    }
    activate_runs(result, result.out + pixel.result + first, end - first, min(count, ITEM_W),
                  PHASES_W * RESULT_CHANNELS);
}

INLINE bool is_clear(Sizes sizes, index_t column, index_t columns) {
    const index_t w = ORIGIN_W + column * STEP_W;
    return column + ITEM_W <= columns && w >= 0
        && w + (ITEM_W - 1) * STEP_W + (MOST_TAPS_W - 1) * TAP_STEP_W < SOURCE_W;
}

KERNEL void depthwise_rows(global const source_t *restrict source, global const acc_t *restrict w, RESULT_PARAMETERS,
                           Sizes sizes) {
    const Result result = RESULT;
    uindex_t id = get_group_id(0);
    const index_t first = peel(&id, CEIL_DIV(RESULT_CHANNELS, BLOCK_C)) * BLOCK_C;
    const index_t end = RESULT_CHANNELS % BLOCK_C == 0 ? first + BLOCK_C : min(first + BLOCK_C, RESULT_CHANNELS);
    const index_t end_row = min(((index_t)id + 1) * SPAN, BATCH * COUNT_D * COUNT_H * PHASES);
    NO_UNROLL for (index_t row = id * SPAN; row < end_row; row++) {
        uindex_t n = row;
        sizes.phase = peel(&n, PHASES);
        const index_t h = peel(&n, COUNT_H), d = peel(&n, COUNT_D), columns = CEIL_DIV(RESULT_W - FIRST_W, PHASES_W);
        if (!pixel_at(sizes, (Position){ n, d, h, 0 }).exists) continue;
#define COMPUTE(column, clear) \
    compute_elements(result, source + n * SOURCE_STRIDE_N, w, sizes, pixel_at(sizes, (Position){ n, d, h, column }), \
                     first, end, clear ? ITEM_W : columns - column, clear)
{% if ("SOURCE_W", "RESULT_W", "ORIGIN_W", "FIRST_W") | reject("in", fixed) | list %}
        NO_UNROLL for (index_t column = 0; column < columns; column += ITEM_W)
            if (is_clear(sizes, column, columns)) COMPUTE(column, true);
            else COMPUTE(column, false);
{% else %}
        // With the two ends apart, the compiler knows which of their elements lie in the padding.
        const index_t last = (columns - 1) / ITEM_W * ITEM_W;
        const bool are_clear = is_clear(sizes, ITEM_W, columns) && is_clear(sizes, last - ITEM_W, columns);
        COMPUTE(0, false);
        NO_UNROLL for (index_t column = ITEM_W; column < last; column += ITEM_W)
            if (are_clear || is_clear(sizes, column, columns)) COMPUTE(column, true);
            else COMPUTE(column, false);
        if (last) COMPUTE(last, false);
{% endif %}
    }
}
