{# Merges each set's moments into its planes' terms, and moves a batch norm's running statistics. A bias is added to x
   before all else, which only moves the means. #}
{% include "generic/norm_elements.cl" %}
{% include "generic/norm_sets.cl" %}
{% include "generic/norm_spread.cl" %}

KERNEL void norm_terms(global const float *moments, global const bias_t *bias, global const gain_t *gain,
                       global const shift_t *shift, global mean_t *running_mean, global variance_t *running_variance,
                       global long *count, global float *terms, Sizes sizes) {
    local Partial meeting[GROUP_SIZE];
    const Set set = set_of(sizes);
    bias += set.channel;
    const float pivot = moments[4 * set.entry], first_bias = bias_of(bias);
    Partial all = { 0, 0, 0 };
    FOR_EACH_BATCH(i, set) {
        float4 stored[AT_ONCE];
        float moved[AT_ONCE];
        IN_BATCH(j) {
            index_t member;
            stored[j] = entry_of(moments, set, i + j * SLICES, &member, sizes), moved[j] = bias_of(bias + member);
        }
        IN_BATCH(j) {
            const float4 part = i + j * SLICES < set.entries ? stored[j] : (float4)0;
            const float offset = part.y / fmax(part.w, 1.0f);
            const float mean = part.w > 0 ? part.x - pivot + (moved[j] - first_bias) + offset : 0;
            const Partial next = { mean, part.z - offset * part.y, part.w };
            all = merged(all, next);
        }
    }
    all = merged_for_all(meeting, all, set.slice, SLICES, COLUMNS);
    const float squares = all.squares < 0 ? 0 : all.squares, inverse = 1 / sqrt(squares / all.count + FLOAT_SIZE(EPS));
    FOR_EACH_MEMBER(member, set) {
        const index_t channel = set.channel + member, at = set.term + member;
        // What the mean loses in its rounding goes to the shift.
        const float offset = all.mean + (first_bias - bias_of(bias + member));
        const float mean = pivot + offset, lost = pivot - mean + offset, scale = inverse * gain_of(gain + channel);
        const float shifted = shift_of(shift + channel) - lost * scale;
{% if vectors.mean %}
        const float momentum = FLOAT_SIZE(MOMENTUM), kept = 1 - momentum;
        const float old_mean = mean_of(running_mean + channel), old_variance = variance_of(running_variance + channel);
        set_mean(running_mean + channel, kept * old_mean + momentum * (mean + first_bias));
        set_variance(running_variance + channel, kept * old_variance + momentum * (squares / (all.count - 1)));
{% endif %}
        if (ONLY_TERMS) {
            terms[at] = scale, terms[TERMS + at] = fma(-mean, scale, shifted);
        } else {
            terms[INVERSES + at] = inverse, terms[MEANS + at] = mean, terms[LOSTS + at] = lost;
            terms[SCALES + at] = scale, terms[SHIFTS + at] = shifted;
        }
    }
    if (COUNTS && !item_id()) ++*count;
}
