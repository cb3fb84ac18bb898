{# Merges each set's sums into what makes dx = g * scale - offset - (x - mean) * slope: corrections[2][TERMS] holds the
   offsets and the slopes. Where a set is all that there is of its channel, its sums are the parameters' gradients. #}
{% include "generic/norm_elements.cl" %}
{% include "generic/norm_sets.cl" %}
typedef float4 Partial;
INLINE Partial merged(Partial a, Partial b) { return a + b; }
{% include "generic/norm_merging.cl" %}

KERNEL void norm_gradient_terms(global const float *sums, global const float *terms, global bias_t *dbias,
                                global gain_t *dgain, global shift_t *dshift, global float *corrections, Sizes sizes) {
    local Partial meeting[GROUP_SIZE];
    const Set set = set_of(sizes);
    terms += set.entries ? set.term : 0;
    const float inverse = terms[INVERSES];
    // The sums of g and of g times the normed x, and both again with each plane's scale.
    Partial all = 0;
    FOR_EACH_BATCH(i, set) IN_BATCH(j) {
        index_t member;
        const float4 part = entry_of(sums, set, i + j * SLICES, &member, sizes);
        const float2 plain = (float2)(part.x, (part.y - terms[LOSTS + member] * part.x) * inverse);
        all += (float4)(plain, plain * terms[SCALES + member]) * (float)(i + j * SLICES < set.entries);
    }
    all = merged_for_all(meeting, all, set.slice, SLICES, COLUMNS);
    const float slope = all.w * FLOAT_SIZE(SHARE) * inverse;
    FOR_EACH_MEMBER(member, set) {
        corrections[set.term + member] = all.z * FLOAT_SIZE(SHARE) - slope * terms[LOSTS + member];
        corrections[TERMS + set.term + member] = slope;
        // A bias of a whole set moves its mean with it, and so changes nothing.
        const index_t at = set.channel;
        if (IS_WHOLE_CHANNEL) set_shift(dshift + at, all.x), set_gain(dgain + at, all.y), set_bias(dbias + at, 0);
    }
}
