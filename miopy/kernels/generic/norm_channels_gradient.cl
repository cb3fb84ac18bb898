{# The gradient of a norm over channels, in one pass over memory. With g the gradient before the activation,
   sums[work-group][2][CHANNELS] gets the sums of g, and of g times the normed x. Each column gathers its own in local
   memory, or if they do not fit there, a work-group has one column, which gathers them where they belong. #}
{% from "common/elements.cl" import fetched with context %}
{% include "generic/norm_elements.cl" %}
{% include "generic/norm_columns.cl" %}
{% include "generic/norm_slopes.cl" %}
{% set space = "local" if LOCAL_SUMS else "global" %}

INLINE void gather({{ space }} float *sums, values_t values) {
    const affine_t total = {{ fetched("sums", "float32", affine_width, aligned, space) }} + by_channel(values);
{% if aligned or affine_width == 1 %}
    *({{ space }} affine_t *)sums = total;
{% else %}
    vstore{{ affine_width }}(total, 0, sums);
{% endif %}
}

KERNEL void norm_channels_gradient(global const x_t *x, global const float *terms, global const gain_t *gain,
                                   global const shift_t *shift, global const y_t *dy, global x_t *dx,
                                   global float *sums, Sizes sizes) {
    local total_t meeting[GROUP_SIZE];
    const Result result = RESULT;
    const float factor = FLOAT_SIZE(FACTOR), share = {{ "1" if norm.kind == "unit" else "1.0f / CHANNELS" }};
    sums += get_group_id(0) * 2 * CHANNELS;
#if LOCAL_SUMS
    local float gathered[LOCAL_SUMS] ALIGNED(32);
#else
    global float *gathered = sums;
#endif
    for (index_t i = get_local_id(0); i < COLUMNS * 2 * CHANNELS; i += GROUP_SIZE) gathered[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    for (int turn = 0; turn < RUN; turn++) {
        const Column column = column_of(turn, sizes);
        const total_t kept = load_totals_if(terms + INVERSES + column.position, column.channels), inverse = fabs(kept);
        const bool is_centred = {{ (norm.kind == "layer") | int }} && column.channels;
        const total_t mean = load_totals_if(terms + MEANS + column.position, is_centred);
        const total_t lost = load_totals_if(terms + LOSTS + column.position, is_centred);
#define READ(channel, at) \
        const values_t normed = (load_x(x + at) - mean - lost) * inverse, scale = gain_of(gain + channel) * factor; \
        const values_t g = before_activation(result, load_y(dy + at), normed * scale + shift_of(shift + channel))
        values_t plain = 0, weighted = 0;
        FOR_EACH_VECTOR(channel, at, column) {
            READ(channel, at);
            plain += g * scale, weighted += g * scale * normed;
        }
        const total_t offset = {{ "total_of(meeting, plain, column, sizes) * share" if norm.kind == "layer" else "0" }};
        const total_t total = total_of(meeting, weighted, column, sizes), slope = kept < 0 ? (total_t)0 : total * share;
        FOR_EACH_VECTOR(channel, at, column) {
            READ(channel, at);
            store_x(dx + at, (g * scale - offset - normed * slope) * inverse);
            if ({{ (vectors.shift is not none) | int }}) gather(gathered + 2 * column.place * CHANNELS + channel, g);
            gather(gathered + (2 * column.place + 1) * CHANNELS + channel, g * normed * factor);
        }
    }
#if LOCAL_SUMS
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = get_local_id(0); i < 2 * CHANNELS; i += GROUP_SIZE) {
        float total = 0;
        for (int place = 0; place < COLUMNS; place++) total += gathered[place * 2 * CHANNELS + i];
        sums[i] = total;
    }
#endif
}
