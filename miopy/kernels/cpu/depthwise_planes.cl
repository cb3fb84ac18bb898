// Depthwise forward and backward-data on a CPU, in either layout, on a private copy of WIDTH channels of the source.
//
// A work-item copies the elements under BLOCK_H x BLOCK_W results, as vectors across the channels. So no lane is idle
// however small the image, and taps that lie wholly in the padding are skipped. ROW_BLOCK rows of taps at a time keep
// a large filter and its elements in the first-level cache. The weights are [tap][channel].
//
// Needs one stride phase, at most two axes, and BLOCK_W a multiple of ITEM_W.
{% from "cpu/partial_vectors.cl" import finishers, readers with context %}
{% from "cpu/plane_rows.cl" import row_copier with context %}
{% from "cpu/transposing.cl" import element_finisher with context %}
{% from "cpu/depthwise_slide.cl" import slide with context %}
{% include "cpu/cores.cl" %}
{% include "cpu/depthwise_slide.cl" %}
{{ row_copier("copy_row", source_dtype, "SOURCE", CHANNELS_LAST) }}
{{ readers("read_w", epilogue.accumulator, epilogue.accumulator, WIDTH) }}
{{ finishers("finish_vector", epilogue, WIDTH, true) if CHANNELS_LAST else element_finisher(epilogue, WIDTH) }}

// Rows have room for a last group of four, and an odd length that spreads them over the cache's sets.
#define PITCH (((BLOCK_W - 1) * WINDOW_STEP + (MOST_TAPS_W - 1) * WINDOW_TAP_STEP + 4) | 1)
#define ACCUMULATORS_PITCH ((BLOCK_W + 3) | 1)

INLINE void add_row(acc_v accumulators[ITEM_W], const acc_v *elements, const acc_v *weights, Taps wide) {
{% if TAP_BLOCK == MOST_TAPS_W %}
    {{ slide(TAP_BLOCK, "weights[%d]", "elements[%d]") | indent(4) | trim }}
{% else %}
    long tap = wide.begin;
{% for count in [TAP_BLOCK] + [2, 1] | select("lt", TAP_BLOCK) | list %}
    NO_UNROLL for (; tap + {{ count }} <= wide.end; tap += {{ count }}) {
        {{ slide(count, "weights[tap + %d]", "elements[tap * WINDOW_TAP_STEP + %d]") | indent(8) | trim }}
    }
{% endfor %}
{% endif %}
}

OUT_OF_LINE void compute_item(global const source_t *restrict source, global const acc_t *restrict w, Result result,
                              long item, Sizes sizes) {
    uindex_t id = item;
    const index_t first_w = peel(&id, CEIL_DIV(COUNT_W, BLOCK_W)) * BLOCK_W,
                  first_h = peel(&id, CEIL_DIV(COUNT_H, BLOCK_H)) * BLOCK_H;
    const index_t channel = peel(&id, CEIL_DIV(GROUPS, WIDTH)) * WIDTH, channels = GROUPS - channel;
    const Pixel corner = pixel_at(sizes, (Position){ id, 0, first_h, first_w });
    const int rows = min((index_t)BLOCK_H, COUNT_H - first_h), columns = min((index_t)BLOCK_W, COUNT_W - first_w);
    const int span_h = (rows - 1) * STEP_H + (TAPS_H - 1) * TAP_STEP_H + 1;
    const int span_w = (CEIL_DIV(columns, ITEM_W) * ITEM_W - 1) * WINDOW_STEP + (MOST_TAPS_W - 1) * WINDOW_TAP_STEP + 1;

    acc_v weights[MOST_TAPS_H][MOST_TAPS_W], elements[SPAN_H][PITCH], totals[BLOCK_H][ACCUMULATORS_PITCH];
    NO_UNROLL for (int tap_h = 0; tap_h < MOST_TAPS_H; tap_h++)
        NO_UNROLL for (int tap_w = 0; tap_w < MOST_TAPS_W; tap_w++) {
            global const acc_t *p = w + W_OFFSET + tap_h * W_STRIDE_H + tap_w * W_STRIDE_W + channel;
            weights[tap_h][tap_w] = GROUPS % WIDTH == 0 || channels >= WIDTH ? read_w(p) : read_w_some(p, 1, channels);
        }
    NO_UNROLL for (int r = 0; r < span_h; r++) {
        const index_t h = wrap(corner.h + r, SOURCE_H);
        if (within(h, SOURCE_H))
            copy_row(elements[r], source, sizes, channel * SOURCE_STRIDE_C + source_offset(sizes, id, 0, h, 0),
                     corner.w, span_w, channels);
    }

    NO_UNROLL for (int column = 0; column < columns; column += ITEM_W) {
        const index_t left = corner.w + column * STEP_W;
        const Taps wide = taps_reaching(left, left + (ITEM_W - 1) * STEP_W, SOURCE_W, TAPS_W, TAP_STEP_W);
        NO_UNROLL for (index_t first_tap = 0; first_tap < MOST_TAPS_H; first_tap += ROW_BLOCK)
            NO_UNROLL for (int row = 0; row < rows; row++) {
                const Taps high =
                    taps_reaching(corner.h + row * STEP_H, corner.h + row * STEP_H, SOURCE_H, TAPS_H, TAP_STEP_H);
                const index_t begin = max(high.begin, first_tap), end = min(high.end, first_tap + ROW_BLOCK);
                if (first_tap && begin >= end) continue;
                acc_v accumulators[ITEM_W];
                UNROLL for (int j = 0; j < ITEM_W; j++) accumulators[j] = 0;
                NO_UNROLL for (long tap_h = begin; tap_h < end; tap_h++)
                    add_row(accumulators, &elements[row * STEP_H + tap_h * TAP_STEP_H][column * WINDOW_STEP],
                            weights[tap_h], wide);
                if (first_tap) UNROLL for (int j = 0; j < ITEM_W; j++) accumulators[j] += totals[row][column + j];
                UNROLL for (int j = 0; j < ITEM_W; j++) totals[row][column + j] = accumulators[j];
            }
    }

    NO_UNROLL for (int row = 0; row < rows; row++) {
        const index_t first = corner.result + channel * RESULT_STRIDE_C + row * RESULT_STRIDE_H;
{% if CHANNELS_LAST %}
        NO_UNROLL for (int i = 0; i < columns; i++)
            finish_vector_some(result, first + i * RESULT_STRIDE_W, channel, (const acc_t *)&totals[row][i], channels);
{% else %}
        NO_UNROLL for (int i = 0; i < columns; i += 4) {
            // Without a residual, which may be the result itself, the last four can overlap those before them.
            const int at = {{ "i" if epilogue.residual else "max(min(i, columns - 4), 0)" }};
            finish_elements(result, first + at, RESULT_STRIDE_C, channel, channels, &totals[row][at], columns - at);
        }
{% endif %}
    }
}

KERNEL void depthwise_planes(global const source_t *restrict source, global const acc_t *restrict w, RESULT_PARAMETERS,
                             Sizes sizes) {
    const Result result = RESULT;
    compute_item(source, w, result, get_group_id(0), sizes);
}
