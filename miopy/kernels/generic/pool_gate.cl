{# y = x times a gate for each image and channel, or its sigmoid; then perhaps a residual and a ReLU.
   y may be the buffer of x or of the residual. #}
{% from "common/exponentials.cl" import exponentials with context %}
{% include "generic/pool_elements.cl" %}
{% set quick = device.is_cpu or device.architecture.inline_ptx %}
{% if quick %}
{{ exponentials("quick", WIDTH) }}
{% endif %}

INLINE values_t sigmoid_of(values_t x) {
{% if quick %}
    return x == x ? quick_divide((values_t)1, quick_exp2_plus(x * -M_LOG2E_F, 1)) : x;
{% else %}
    return 1 / (1 + exp(-x));
{% endif %}
}

KERNEL void pool_gate(global const source_t *x, global const source_t *gates, global const source_t *residual,
                      global result_t *y, Sizes sizes) {
    const Share share = share_of(sizes);
    if (!share.count) return;
    for (index_t vector = share.vector; vector < share.end; vector++) {
        const values_t given = load(gates + share.image * CHANNELS + vector * WIDTH);
        const values_t gate = HAS_SIGMOID ? sigmoid_of(given) : given;
        NO_UNROLL for (index_t i = 0; i < share.count; i += AT_ONCE) {
            const index_t at = (share.position + i * SLICES) * CHANNELS + vector * WIDTH, step = SLICES * CHANNELS;
            values_t values[AT_ONCE], addends[AT_ONCE];
            UNROLL for (int j = 0; j < AT_ONCE; j++) {
                values[j] = load_if(x + at + j * step, i + j < share.count);
                if (HAS_RESIDUAL) addends[j] = load_if(residual + at + j * step, i + j < share.count);
            }
            UNROLL for (int j = 0; j < AT_ONCE; j++) {
                const values_t zero = 0, value = HAS_RESIDUAL ? fma(values[j], gate, addends[j]) : values[j] * gate;
                if (i + j < share.count) store(y + at + j * step, HAS_RELU ? (value < zero ? zero : value) : value);
            }
        }
    }
}
