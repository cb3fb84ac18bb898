// The gradient of depthwise weights on a CPU, with the channels first. The names are those of the forward sliding
// window.
//
// A work-item takes WIDTH channels and one of SPLITS splits of dy's blocks of BLOCK_H x BLOCK_W. It copies each block,
// and the source under it, as vectors across the channels, and writes its split's copy of the gradient at the end.
//
// Needs at most two axes.
{% from "cpu/plane_rows.cl" import row_copier with context %}
{% include "cpu/cores.cl" %}
{% include "cpu/depthwise_slide.cl" %}
typedef {{ c_type(dy_dtype) }} dy_t;
{{ row_copier("copy_source", source_dtype, "SOURCE", false) }}
{{ row_copier("copy_dy", dy_dtype, "RESULT", false) }}

// Rows have room for a last group of four, and an odd length that spreads them over the cache's sets.
#define PITCH (((BLOCK_W - 1) * WINDOW_STEP + (MOST_TAPS_W - 1) * WINDOW_TAP_STEP + 4) | 1)

// One row of dy under one row of taps.
INLINE void add_row(acc_v totals[MOST_TAPS_W], const acc_v *gradients, const acc_v *elements, long columns) {
    acc_v accumulators[MOST_TAPS_W];
    UNROLL for (int tap = 0; tap < MOST_TAPS_W; tap++) accumulators[tap] = 0;
    NO_UNROLL for (long i = 0; i < columns; i++)
        UNROLL for (int tap = 0; tap < MOST_TAPS_W; tap++)
            accumulators[tap] =
                multiply_add(elements[i * WINDOW_STEP + tap * WINDOW_TAP_STEP], gradients[i], accumulators[tap]);
    UNROLL for (int tap = 0; tap < MOST_TAPS_W; tap++) totals[tap] += accumulators[tap];
}

OUT_OF_LINE void compute_item(global const dy_t *restrict dy, global const source_t *restrict source, Result result,
                              uindex_t split, Sizes sizes) {
    // The last vector moves back, so as to end with the channels.
    const index_t own = peel(&split, CEIL_DIV(GROUPS, WIDTH)) * WIDTH;
    const index_t channel = max(min(own, (index_t)GROUPS - WIDTH), (index_t)0), channels = GROUPS - channel;
    const index_t across = CEIL_DIV(COUNT_W, BLOCK_W), down = CEIL_DIV(COUNT_H, BLOCK_H);
    const index_t blocks = BATCH * down * across;
    acc_v totals[MOST_TAPS_H][MOST_TAPS_W], elements[SPAN_H][PITCH], gradients[BLOCK_W + 3];
    NO_UNROLL for (int tap_h = 0; tap_h < MOST_TAPS_H; tap_h++)
        UNROLL for (int tap = 0; tap < MOST_TAPS_W; tap++) totals[tap_h][tap] = 0;

    NO_UNROLL for (uindex_t block = split * blocks / SPLITS; block < (split + 1) * blocks / SPLITS; block++) {
        uindex_t image = block;
        const index_t first_w = peel(&image, across) * BLOCK_W, first_h = peel(&image, down) * BLOCK_H;
        const Pixel corner = pixel_at(sizes, (Position){ image, 0, first_h, first_w });
        const int rows = min((index_t)BLOCK_H, COUNT_H - first_h), columns = min((index_t)BLOCK_W, COUNT_W - first_w);
        const int span_w = (columns - 1) * WINDOW_STEP + (MOST_TAPS_W - 1) * WINDOW_TAP_STEP + 1;
        int copied = 0;
        NO_UNROLL for (int row = 0; row < rows; row++) {
            // Rows are copied when they are first needed, and so are still in the nearest cache.
            NO_UNROLL for (; copied <= row * STEP_H + (TAPS_H - 1) * TAP_STEP_H; copied++) {
                const index_t h = wrap(corner.h + copied, SOURCE_H);
                if (within(h, SOURCE_H))
                    copy_source(elements[copied], source, sizes,
                                channel * SOURCE_STRIDE_C + source_offset(sizes, image, 0, h, 0), corner.w, span_w,
                                channels);
            }
            copy_dy(gradients, dy, sizes,
                    image * RESULT_STRIDE_N + channel * RESULT_STRIDE_C + (first_h + row) * RESULT_STRIDE_H, first_w,
                    columns, channels);
            const index_t top = corner.h + row * STEP_H;
            const Taps high = taps_reaching(top, top, SOURCE_H, TAPS_H, TAP_STEP_H);
            NO_UNROLL for (long tap_h = high.begin; tap_h < high.end; tap_h++)
                add_row(totals[tap_h], gradients, elements[row * STEP_H + tap_h * TAP_STEP_H], columns);
        }
    }

    NO_UNROLL for (index_t lane = own - channel; lane < min(channels, (index_t)WIDTH); lane++)
        NO_UNROLL for (index_t tap_h = 0; tap_h < MOST_TAPS_H; tap_h++) {
            const index_t first = split * SPLIT_STRIDE + (channel + lane) * W_STRIDE_GROUP + tap_h * W_STRIDE_H;
            UNROLL for (int tap = 0; tap < MOST_TAPS_W; tap++)
                finish(result, first + tap * W_STRIDE_W, 0, ((const acc_t *)&totals[tap_h][tap])[lane]);
        }
}

KERNEL void depthwise_planes_gradient(global const dy_t *restrict dy, global const source_t *restrict source,
                                      RESULT_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    compute_item(dy, source, result, get_group_id(0), sizes);
}
