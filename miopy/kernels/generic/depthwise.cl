// Depthwise convolution, forward and backward-data, with any multiplier (solvers/common/sliding_window.py).
//
// An item computes ITEM_H rows of ITEM_W vectors, in one stride phase. It takes each source row once, and adds it to
// every result row that a tap joins it to. From UNROLLING 1 on, the row's elements are read once into a window of
// registers that the taps slide over; UNROLLING 2 also unrolls the rows, so that all their loads overlap.
//
// With a WIDTH of 1, an item reads and writes neighbours along W as aligned runs of SOURCE_RUN and RESULT_RUN. Its
// window then starts LEAD elements into a run.
{% from "common/elements.cl" import reader with context %}
{% from "common/epilogue.cl" import finisher with context %}
{% include "generic/depthwise_lanes.cl" %}
{{ finisher("finish_vector", epilogue, WIDTH, ACROSS_CHANNELS, ACROSS_CHANNELS and not device.is_cpu) }}
{{ finisher("finish_run", epilogue, RESULT_RUN, false, true) if RESULT_RUN > 1 else "" }}
typedef {{ c_type(w_dtype) }} w_t;
{{ reader("w_read", w_dtype, epilogue.accumulator) }}
{{ reader("w_read_vector", w_dtype, epilogue.accumulator, WIDTH, not device.is_cpu) }}

// Results along W in one vector.
#define RUN (ACROSS_CHANNELS ? 1 : WIDTH)

INLINE index_t filter_offset(Sizes sizes, index_t channel) {
    return channel / FILTERS * W_STRIDE_GROUP + channel % FILTERS * W_STRIDE_FILTER;
}

INLINE acc_v weight_lanes(global const w_t *tap, Sizes sizes, index_t channel) {
{% if not ACROSS_CHANNELS %}
    return (acc_v)(w_read(tap + filter_offset(sizes, channel)));
{% elif WEIGHTS_ADJACENT %}
    return w_read_vector(tap + channel);
{% else %}
    Vector weights;
    UNROLL for (int lane = 0; lane < WIDTH; lane++)
        weights.each[lane] = w_read(tap + filter_offset(sizes, channel + lane));
    return weights.all;
{% endif %}
}

#define SPAN_W ((ITEM_W - 1) * RUN * WINDOW_STEP + (MOST_TAPS_W - 1) * WINDOW_TAP_STEP + 1)

{% if SOURCE_RUN > 1 %}
{{ reader("source_read_run", source_dtype, epilogue.accumulator, SOURCE_RUN, true) }}

// A run of which the window holds little is read by the element.
INLINE void read_window(acc_t window[SPAN_W], global const source_t *row, Sizes sizes, index_t left, bool wanted) {
    UNROLL for (int first = -LEAD; first < SPAN_W; first += SOURCE_RUN) {
        const bool is_whole = first + SOURCE_RUN / 2 > 0 && first + SOURCE_RUN / 2 < SPAN_W;
        const bool exists = wanted & within(left + first, SOURCE_W);
        const union { {{ c_type(epilogue.accumulator, SOURCE_RUN) }} all; acc_t each[SOURCE_RUN]; } run =
            { source_read_run_if(row + left + first, is_whole && exists) };
        UNROLL for (int i = first; i < first + SOURCE_RUN; i++)
            if (i >= 0 && i < SPAN_W)
                window[i] = is_whole ? run.each[i - first] : source_read_if(row + left + i, exists);
    }
}
{% endif %}

// Adds the source row `row`, the r-th under the item, to the accumulators. A row in the padding is `absent`.
INLINE void add_row(acc_v accumulators[ITEM_H][ITEM_W], global const source_t *row, bool absent, global const w_t *taps,
                    Sizes sizes,
                    index_t channel, index_t c, index_t left, index_t r) {
{% if UNROLLING %}
    acc_v window[SPAN_W];
{% if SOURCE_RUN > 1 %}
    read_window(window, row + (channel / FILTERS * CHANNELS + c) * SOURCE_STRIDE_C, sizes, left, !absent);
{% else %}
    UNROLL for (int i = 0; i < SPAN_W; i++) window[i] = source_lanes(row, sizes, channel, c, left + i, !absent);
{% endif %}
{% endif %}
    UNROLL for (int i = 0; i < ITEM_H; i++) {
        const index_t reach = r - i * STEP_H, tap_h = reach / TAP_STEP_H;
        if (reach < 0 || reach % TAP_STEP_H != 0 || tap_h >= TAPS_H) continue;
        {{ "UNROLL" if UNROLLING else "NO_UNROLL" }} for (int tap_w = 0; tap_w < MOST_TAPS_W; tap_w++) {
            if (tap_w >= TAPS_W) break;
            const acc_v weights = weight_lanes(taps + tap_h * W_STRIDE_H + tap_w * W_STRIDE_W, sizes, channel);
            UNROLL for (int j = 0; j < ITEM_W; j++) {
{% if UNROLLING %}
                const acc_v values = window[j * RUN * WINDOW_STEP + tap_w * WINDOW_TAP_STEP];
{% else %}
                const acc_v values =
                    source_lanes(row, sizes, channel, c, left + j * RUN * STEP_W + tap_w * TAP_STEP_W, true);
{% endif %}
                accumulators[i][j] = multiply_add(values, weights, accumulators[i][j]);
            }
        }
    }
}

KERNEL void depthwise(global const source_t *restrict source, global const w_t *restrict w, RESULT_PARAMETERS,
                      Sizes sizes) {
    const Result result = RESULT;
    FOR_EACH_ITEM(item, ITEMS) {
        uindex_t rest = item;
{% if ACROSS_CHANNELS %}
        const index_t channel = peel(&rest, GROUPS * FILTERS / WIDTH) * WIDTH;
{% endif %}
        const index_t first_w = peel(&rest, CEIL_DIV(COUNT_W, ITEM_W * RUN)) * ITEM_W * RUN;
        sizes.phase = peel(&rest, PHASES);
        const index_t first_h = peel(&rest, CEIL_DIV(COUNT_H, ITEM_H)) * ITEM_H, count_d = peel(&rest, COUNT_D);
{% if not ACROSS_CHANNELS %}
        const index_t channel = peel(&rest, GROUPS * FILTERS);
{% endif %}
        const index_t n = rest, out_d = FIRST_D + count_d * PHASES_D;
        if (out_d >= RESULT_D) continue;

        acc_v accumulators[ITEM_H][ITEM_W];
        UNROLL for (int i = 0; i < ITEM_H * ITEM_W; i++) accumulators[i / ITEM_W][i % ITEM_W] = 0;
        for (index_t c = 0; c < CHANNELS; c++)
            for (index_t tap_d = 0; tap_d < TAPS_D; tap_d++) {
                const index_t d = wrap(ORIGIN_D + count_d * STEP_D + tap_d * TAP_STEP_D, SOURCE_D);
                if (!within(d, SOURCE_D)) continue;
                {{ "UNROLL" if UNROLLING == 2 else "NO_UNROLL" }} for (index_t r = 0; r < SPAN_H; r += ROW_STEP) {
                    const index_t h = wrap(ORIGIN_H + first_h * STEP_H + r, SOURCE_H);
                    if (UNROLLING < 2 && !within(h, SOURCE_H)) continue;
                    add_row(accumulators, source + n * SOURCE_STRIDE_N + d * SOURCE_STRIDE_D + h * SOURCE_STRIDE_H,
                            !within(h, SOURCE_H),
                            w + W_OFFSET + c * W_STRIDE_CHANNEL + tap_d * W_STRIDE_D, sizes, channel, c,
                                ORIGIN_W + first_w * STEP_W, r);
                }
            }

        UNROLL for (int i = 0; i < ITEM_H * ITEM_W; i += RESULT_RUN) {
            const index_t out_h = FIRST_H + (first_h + i / ITEM_W) * PHASES_H,
                          out_w = FIRST_W + (first_w + i % ITEM_W * RUN) * PHASES_W;
            const index_t row =
                n * RESULT_STRIDE_N + channel * RESULT_STRIDE_C + out_d * RESULT_STRIDE_D + out_h * RESULT_STRIDE_H;
            if (out_h >= RESULT_H || out_w >= RESULT_W) continue;
{% if RESULT_RUN > 1 %}
            const acc_t *run = accumulators[i / ITEM_W] + i % ITEM_W;
            finish_run(result, row + out_w, channel,
                       ({{ c_type(epilogue.accumulator, RESULT_RUN) }})({{ listed("run[#]", range(RESULT_RUN)) }}));
{% else %}
            const Vector values = { accumulators[i / ITEM_W][i % ITEM_W] };
            if (RUN == 1 || (PHASES_W * RESULT_STRIDE_W == 1 && out_w + WIDTH <= RESULT_W)) {
                finish_vector(result, row + out_w * RESULT_STRIDE_W, channel, values.all);
                continue;
            }
            for (int lane = 0; lane < WIDTH && out_w + lane * PHASES_W < RESULT_W; lane++)
                finish(result, row + (out_w + lane * PHASES_W) * RESULT_STRIDE_W, channel, values.each[lane]);
{% endif %}
        }
    }
}
