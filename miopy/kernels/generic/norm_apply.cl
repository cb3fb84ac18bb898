{# y = activation((x - mean) * scale + shift + residual), with the terms of each plane. #}
{% include "generic/norm_elements.cl" %}
{% include "generic/norm_planes.cl" %}

KERNEL void norm_apply(global const x_t *x, global const float *terms, global const y_t *residual, global y_t *y,
                       Sizes sizes) {
    const Share share = share_of(sizes);
    if (!share.exists) return;
    const Result result = RESULT;
    terms += share.term;
    const values_t mean = term(terms + MEANS), scale = term(terms + SCALES), shift = term(terms + SHIFTS);
    FOR_EACH_BATCH(i, share) {
        ASK_AHEAD(x, share, i), ASK_AHEAD(y, share, i);
        if (HAS_RESIDUAL) ASK_AHEAD(residual, share, i);
        values_t values[AT_ONCE], added[AT_ONCE];
        IN_BATCH(j) {
            values[j] = load_x(x + place_of(share, i + j));
            if (HAS_RESIDUAL) added[j] = load_y(residual + place_of(share, i + j));
        }
        IN_BATCH(j) {
            const values_t normed = fma(values[j] - mean, scale, shift);
            const values_t activated = activate(result, 0, HAS_RESIDUAL ? normed + added[j] : normed);
            if (i + j < share.count) store_y(y + place_of(share, i + j), activated);
        }
    }
    FOR_EACH_LEFT_OVER(at, share) {
        const float normed = fma(load_one_x(x + at) - terms[MEANS], terms[SCALES], terms[SHIFTS]);
        store_one_y(y + at, activate_one(result, 0, normed + load_one_y_if(residual + at, HAS_RESIDUAL)));
    }
}
