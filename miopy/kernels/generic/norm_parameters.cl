{# The gradients of the gain, the shift and the bias, from sums[PARTS][CHANNELS]. A column takes one channel.
   Over planes, an image has SPLITS of the parts, and the bias's gradient is the sum of dx. Over channels, the first two
   sums need only be added up. #}
{% include "generic/norm_elements.cl" %}
typedef float4 Partial;
INLINE Partial merged(Partial a, Partial b) { return a + b; }
{% include "generic/norm_merging.cl" %}

KERNEL void norm_parameters(global const float *sums, global const float *terms, global const float *corrections,
                            global bias_t *dbias, global gain_t *dgain, global shift_t *dshift, Sizes sizes) {
    local Partial meeting[GROUP_SIZE];
    uindex_t slice = get_local_id(0);
    const index_t channel = get_group_id(0) * COLUMNS + peel(&slice, COLUMNS);
    Partial all = 0;
    _Pragma("unroll 4") for (uindex_t part = slice; part < (channel < CHANNELS ? PARTS : 0); part += SLICES) {
{% if norm.is_over_planes %}
        const float4 stored = ((global const float4 *)sums)[part * CHANNELS + channel];
        const index_t at = part / SPLITS * CHANNELS + channel;
        all.x += stored.x, all.y += (stored.y - terms[LOSTS + at] * stored.x) * terms[INVERSES + at];
        if (SUMS_GAPS)
            all.z += stored.x * terms[SCALES + at] - stored.w * corrections[at] - stored.z * corrections[TERMS + at];
{% else %}
        all.x += sums[2 * part * CHANNELS + channel], all.y += sums[(2 * part + 1) * CHANNELS + channel];
{% endif %}
    }
    all = merged_over(meeting, all, slice, SLICES, COLUMNS);
    if (channel < CHANNELS && !slice)
        set_shift(dshift + channel, all.x), set_gain(dgain + channel, all.y), set_bias(dbias + channel, all.z);
}
