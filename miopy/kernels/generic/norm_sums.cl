{# The first pass of the gradients. With g the gradient before the activation,
   sums[image][split][channel] = (sum of g, sum of g * (x - mean), sum of x - mean, count).
   Where a residual was added, g is its gradient, and is stored. `kept` is then a ReLU's result, or the residual. #}
{% include "generic/norm_elements.cl" %}
{% include "generic/norm_planes.cl" %}
{% include "generic/norm_slopes.cl" %}
typedef struct { affine_t plain, weighted; {{ "affine_t gaps; float count; " if SUMS_GAPS else "" }}} Partial;

INLINE Partial merged(Partial a, Partial b) {
    a.plain += b.plain, a.weighted += b.weighted;
#if SUMS_GAPS
    a.gaps += b.gaps, a.count += b.count;
#endif
    return a;
}

{% include "generic/norm_merging.cl" %}

KERNEL void norm_sums(global const x_t *x, global const float *terms, global const y_t *dy, global const y_t *more_dy,
                      global const y_t *kept, global y_t *dresidual, global float *sums, Sizes sizes) {
    local Partial meeting[GROUP_SIZE];
    const Share share = share_of(sizes);
    const Result result = RESULT;
    terms += share.exists ? share.term : 0;
    const values_t mean = term(terms + MEANS), scale = term(terms + SCALES), shift = term(terms + SHIFTS);
    values_t plain = 0, weighted = 0, gaps = 0;
    FOR_EACH_BATCH(i, share) {
        ASK_AHEAD(x, share, i), ASK_AHEAD(dy, share, i);
        values_t values[AT_ONCE], gradients[AT_ONCE], more[AT_ONCE], others[AT_ONCE];
        IN_BATCH(j) {
            const index_t at = place_of(share, i + j);
            values[j] = load_x(x + at), gradients[j] = load_y_if(dy + at, i + j < share.count);
            if (HAS_MORE_DY) more[j] = load_y_if(more_dy + at, i + j < share.count);
            if (KEEPS_RESULT || KEEPS_RESIDUAL) others[j] = load_y(kept + at);
        }
        IN_BATCH(j) {
            const values_t gap = values[j] - mean, normed = fma(gap, scale, shift);
            const values_t total = KEEPS_RESULT ? others[j] : KEEPS_RESIDUAL ? normed + others[j] : normed;
            const values_t g = before_activation(result, HAS_MORE_DY ? gradients[j] + more[j] : gradients[j], total);
            plain += g, weighted = fma(g, gap, weighted), gaps += gap * (float)(i + j < share.count);
            if (STORES_GRADIENT && i + j < share.count) store_y(dresidual + place_of(share, i + j), g);
        }
    }
    Partial own = { by_channel(plain), by_channel(weighted) };
#if SUMS_GAPS
    own.gaps = by_channel(gaps), own.count = share.count * (WIDTH / VECTOR_CHANNELS);
#endif
    own = merged_over(meeting, own, share.slice, SLICES, SLICE_DISTANCE);
    if (!share.exists || share.slice) return;
    const Affine first = { own.plain }, second = { own.weighted }, third = { {{ "own.gaps" if SUMS_GAPS else "0" }} };
    UNROLL for (int i = 0; i < VECTOR_CHANNELS; i++)
        ((global float4 *)sums)[share.entry + i] =
            (float4)(first.each[i], second.each[i], third.each[i], {{ "own.count" if SUMS_GAPS else "0" }});
}
