// Depthwise convolution, forward and backward-data, with any multiplier (solvers/steps/sweep.py).
//
// An item computes ITEM_W vectors of one row of the result, in one stride phase. With the taps of a row
// unrolled, neighbouring results share their loads, so the source slides through registers.
{% from "elements.cl" import reader with context %}
{% from "epilogue.cl" import finisher with context %}
{% include "depthwise_lanes.cl" %}
{{ finisher("finish_vector", epilogue, WIDTH, ACROSS_CHANNELS, ACROSS_CHANNELS and not device.is_cpu) }}
typedef {{ c_type(w_dtype) }} w_t;
{{ reader("w_read", w_dtype, epilogue.accumulator) }}
{{ reader("w_read_vector", w_dtype, epilogue.accumulator, WIDTH, not device.is_cpu) }}

// Results along W in one vector.
#define RUN (ACROSS_CHANNELS ? 1 : WIDTH)

INLINE index_t filter_offset(Sizes sizes, index_t channel) {
    return channel / FILTERS * W_STRIDE_GROUP + channel % FILTERS * W_STRIDE_FILTER;
}

INLINE sum_v weight_lanes(global const w_t *tap, Sizes sizes, index_t channel) {
{% if not ACROSS_CHANNELS %}
    return (sum_v)(w_read(tap + filter_offset(sizes, channel)));
{% elif WEIGHTS_ADJACENT %}
    return w_read_vector(tap + channel);
{% else %}
    Vector weights;
    UNROLL for (int lane = 0; lane < WIDTH; lane++) weights.each[lane] = w_read(tap + filter_offset(sizes, channel + lane));
    return weights.all;
{% endif %}
}

KERNEL void depthwise(global const source_t *restrict source, global const w_t *restrict w, RESULT_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    FOR_EACH_ITEM(item, ITEMS) {
        uindex_t rest = item;
{% if ACROSS_CHANNELS %}
        const index_t channel = peel(&rest, GROUPS * FILTERS / WIDTH) * WIDTH;
{% endif %}
        const index_t first_w = peel(&rest, CEIL_DIV(COUNT_W, ITEM_W * RUN)) * ITEM_W * RUN;
        sizes.phase = peel(&rest, PHASES);
        const index_t count_h = peel(&rest, COUNT_H), count_d = peel(&rest, COUNT_D);
{% if not ACROSS_CHANNELS %}
        const index_t channel = peel(&rest, GROUPS * FILTERS);
{% endif %}
        const index_t n = rest, out_d = FIRST_D + count_d * PHASES_D, out_h = FIRST_H + count_h * PHASES_H;
        if (out_d >= RESULT_D || out_h >= RESULT_H) continue;

        sum_v sums[ITEM_W];
        UNROLL for (int j = 0; j < ITEM_W; j++) sums[j] = 0;
        for (index_t c = 0; c < CHANNELS; c++)
            for (index_t tap_d = 0; tap_d < TAPS_D; tap_d++)
                NO_UNROLL for (index_t tap_h = 0; tap_h < TAPS_H; tap_h++) {
                    const index_t d = wrap(ORIGIN_D + count_d * STEP_D + tap_d * TAP_STEP_D, SOURCE_D);
                    const index_t h = wrap(ORIGIN_H + count_h * STEP_H + tap_h * TAP_STEP_H, SOURCE_H);
                    if (!within(d, SOURCE_D) || !within(h, SOURCE_H)) continue;
                    global const source_t *row = source + n * SOURCE_STRIDE_N + d * SOURCE_STRIDE_D + h * SOURCE_STRIDE_H;
                    global const w_t *taps = w + W_OFFSET + c * W_STRIDE_CHANNEL + tap_d * W_STRIDE_D + tap_h * W_STRIDE_H;
                    {{ "UNROLL" if UNROLLING else "NO_UNROLL" }} for (index_t tap_w = 0; tap_w < MOST_TAPS_W; tap_w++) {
                        if (tap_w >= TAPS_W) break;
                        const sum_v weights = weight_lanes(taps + tap_w * W_STRIDE_W, sizes, channel);
                        UNROLL for (int j = 0; j < ITEM_W; j++) {
                            const index_t at = ORIGIN_W + (first_w + j * RUN) * STEP_W + tap_w * TAP_STEP_W;
                            sums[j] = multiply_add(source_lanes(row, sizes, channel, c, at), weights, sums[j]);
                        }
                    }
                }

        const index_t row = n * RESULT_STRIDE_N + channel * RESULT_STRIDE_C + out_d * RESULT_STRIDE_D + out_h * RESULT_STRIDE_H;
        UNROLL for (int j = 0; j < ITEM_W; j++) {
            const index_t out_w = FIRST_W + (first_w + j * RUN) * PHASES_W;
            if (out_w >= RESULT_W) break;
            if (RUN == 1 || (PHASES_W * RESULT_STRIDE_W == 1 && out_w + WIDTH <= RESULT_W)) {
                finish_vector(result, row + out_w * RESULT_STRIDE_W, channel, sums[j]);
                continue;
            }
            const Vector values = { sums[j] };
            for (int lane = 0; lane < WIDTH && out_w + lane * PHASES_W < RESULT_W; lane++)
                finish(result, row + (out_w + lane * PHASES_W) * RESULT_STRIDE_W, channel, values.each[lane]);
        }
    }
}
