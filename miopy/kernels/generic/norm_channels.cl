{# A norm over the channels of each position, with its activation. The later passes find the elements in a cache. #}
{% include "generic/norm_elements.cl" %}
{% include "generic/norm_columns.cl" %}

KERNEL void norm_channels(global const x_t *x, global const gain_t *gain, global const shift_t *shift, global y_t *y,
                          global float *terms, Sizes sizes) {
    local total_t meeting[GROUP_SIZE];
    const Result result = RESULT;
    const float eps = FLOAT_SIZE(EPS), share = 1.0f / CHANNELS;
    for (int turn = 0; turn < RUN; turn++) {
        const Column column = column_of(turn, sizes);
        total_t mean = 0, lost = 0;
        values_t sum = 0, squares = 0;
{% if norm.kind == "layer" %}
        FOR_EACH_VECTOR(channel, at, column) sum += load_x(x + at);
        mean = total_of(meeting, sum, column, sizes) * share;
        sum = 0;
{% endif %}
        FOR_EACH_VECTOR(channel, at, column) {
            const values_t gap = load_x(x + at) - mean;
            sum += gap, squares = fma(gap, gap, squares);
        }
{% if norm.kind == "layer" %}
        // What the first sum lost in its rounding.
        lost = total_of(meeting, sum, column, sizes) * share;
{% endif %}
        const total_t total = total_of(meeting, squares, column, sizes);
{% if norm.kind == "unit" %}
        const total_t length = sqrt(total), inverse = 1 / (length < eps ? (total_t)eps : length);
{% else %}
        const total_t inverse = 1 / sqrt(fabs(total * share - lost * lost) + eps);
{% endif %}
        const total_t scale = inverse * FLOAT_SIZE(FACTOR);
        FOR_EACH_VECTOR(channel, at, column) {
            const values_t normed = (load_x(x + at) - mean - lost) * scale;
            store_y(y + at, activate(result, 0, normed * gain_of(gain + channel) + shift_of(shift + channel)));
        }
        if (KEEPS_TERMS && column.channels && !column.slice) {
{% if norm.kind == "unit" %}
            // Its sign tells that x was divided by eps, which does not depend on x.
            store_totals(terms + INVERSES + column.position, length < eps ? -inverse : inverse);
{% else %}
            store_totals(terms + INVERSES + column.position, inverse);
{% endif %}
{% if norm.kind == "layer" %}
            store_totals(terms + MEANS + column.position, mean), store_totals(terms + LOSTS + column.position, lost);
{% endif %}
        }
    }
}
