// Copies a convolution's input through its activation. An item is WIDTH elements, or the last few.
//
// With INPUT_TERMS, a scale and a shift come first. An item then lies in one channel or ACROSS_CHANNELS of one pixel.
{% from "common/elements.cl" import fetched, reader, writer with context %}
{% from "common/input_activation.cl" import input_activator with context %}
{% set stored, wide = input_activation.dtype, input_activation.activation_dtype %}
{% for suffix, width in (("vector", WIDTH), ("one", 1)) %}
{{ reader("read_" ~ suffix, stored, wide, width, not device.is_cpu) }}
{{ input_activator("activate_" ~ suffix, width) }}
{{ writer("write_" ~ suffix, stored, wide, width, not device.is_cpu) }}
{% endfor %}
typedef {{ c_type(stored) }} element_t;
typedef {{ c_type(wide) }} term_t;

KERNEL void activate(global const element_t *restrict source, global element_t *restrict target,
                     {{ "global const term_t *scale, global const term_t *shift, " * INPUT_TERMS }}Sizes sizes) {
    FOR_EACH_ITEM(item, CEIL_DIV(ELEMENTS, WIDTH)) {
        const uindex_t first = item * WIDTH;
{% if INPUT_TERMS %}
{% set width = WIDTH if ACROSS_CHANNELS else 1 %}
        const uindex_t channel = (ACROSS_CHANNELS ? first : first / POSITIONS) % CHANNELS;
        const uindex_t at = first / ELEMENTS_WITH_THE_SAME_TERMS * CHANNELS + channel;
        const {{ c_type(wide, width) }} factor = {{ fetched("scale + at", wide, width, not device.is_cpu) }};
        const {{ c_type(wide, width) }} offset = {{ fetched("shift + at", wide, width, not device.is_cpu) }};
        write_vector(target + first, activate_vector(read_vector(source + first) * factor + offset));
{% else %}
        if (first + WIDTH <= ELEMENTS) write_vector(target + first, activate_vector(read_vector(source + first)));
        else
            NO_UNROLL for (index_t at = first; at < ELEMENTS; at++)
                write_one(target + at, activate_one(read_one(source + at)));
{% endif %}
    }
}
