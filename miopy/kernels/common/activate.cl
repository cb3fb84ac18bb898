// Copies a convolution's input through its activation. An item is WIDTH elements, or the last few.
{% from "common/elements.cl" import reader, writer with context %}
{% from "common/input_activation.cl" import input_activator with context %}
{% set stored, wide = input_activation.dtype, input_activation.activation_dtype %}
{% for suffix, width in (("vector", WIDTH), ("one", 1)) %}
{{ reader("read_" ~ suffix, stored, wide, width, not device.is_cpu) }}
{{ input_activator("activate_" ~ suffix, width) }}
{{ writer("write_" ~ suffix, stored, wide, width, not device.is_cpu) }}
{% endfor %}
typedef {{ c_type(stored) }} element_t;

KERNEL void activate(global const element_t *restrict source, global element_t *restrict target, Sizes sizes) {
    FOR_EACH_ITEM(item, CEIL_DIV(ELEMENTS, WIDTH)) {
        const index_t first = item * WIDTH;
        if (first + WIDTH <= ELEMENTS) write_vector(target + first, activate_vector(read_vector(source + first)));
        else
            NO_UNROLL for (index_t at = first; at < ELEMENTS; at++)
                write_one(target + at, activate_one(read_one(source + at)));
    }
}
