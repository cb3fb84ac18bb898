{# For each of a few layers, the scale and shift per channel that its bias and batch norm amount to.
   Types and sizes arrive at run time, so this is compiled once. #}
#define ABSENT 0
#define FLOAT32 1
#define FLOAT16 2

// `kinds` has two bits for each of a layer's tensors. The fourth kind is bfloat16.
INLINE float term(global const uchar *tensor, int kinds, int role, int channel, float otherwise) {
    const int kind = kinds >> 2 * role & 3;
    if (kind == ABSENT) return otherwise;
    if (kind == FLOAT32) return ((global const float *)tensor)[channel];
    if (kind == FLOAT16) return vload_half(channel, (global const half *)tensor);
    return as_float((uint)((global const ushort *)tensor)[channel] << 16);
}

KERNEL void channel_terms(
    global float *terms,
{% for layer in range(LAYERS) %}
{% for role in roles %}
    global const uchar *{{ role }}{{ layer }},
{% endfor %}
{% endfor %}
    Sizes sizes) {
    uindex_t group = get_group_id(0);
    const int channel = peel(&group, BLOCKS) * GROUP_SIZE + get_local_id(0);
    // Arguments are picked by constant indices, or a GPU would first copy them all to each work-item's own memory.
    global const uchar {{ listed("*#", roles) }};
    int channels, kinds, eps_bits, start;
    switch (group) {
{% for layer in range(LAYERS) %}
    {{ "default" if loop.last else "case %d" % layer }}:
        {% for role in roles %}{{ role }} = {{ role }}{{ layer }}{{ ";" if loop.last else ", " }}{% endfor +%}
        channels = sizes.channels[{{ layer }}], kinds = sizes.kinds[{{ layer }}];
        eps_bits = sizes.eps_bits[{{ layer }}], start = sizes.start[{{ layer }}];
        break;
{% endfor %}
    }
    if (channel >= channels) return;
    const float offset = term(bias, kinds, 0, channel, 0) - term(mean, kinds, 1, channel, 0);
    const float spread = sqrt(term(variance, kinds, 2, channel, 1) + as_float(eps_bits));
    const float scale = term(gain, kinds, 3, channel, 1) / spread;
    const float shifted = offset * scale + term(shift, kinds, 4, channel, 0);
    terms[start + channel] = scale;
    terms[start + CEIL_DIV(channels, ALIGNMENT) * ALIGNMENT + channel] = shifted;
}
