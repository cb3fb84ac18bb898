{# dx = g * scale - offset - (x - mean) * slope, where g is the gradient before the activation. #}
{% include "generic/norm_elements.cl" %}
{% include "generic/norm_planes.cl" %}
{% include "generic/norm_slopes.cl" %}

KERNEL void norm_gradient(global const x_t *x, global const float *terms, global const float *corrections,
                          global const y_t *dy, global x_t *dx, Sizes sizes) {
    const Share share = share_of(sizes);
    if (!share.exists) return;
    const Result result = RESULT;
    terms += share.term, corrections += share.term;
    const values_t mean = term(terms + MEANS), scale = term(terms + SCALES), shift = term(terms + SHIFTS);
    const values_t offset = term(corrections), slope = term(corrections + TERMS);
    FOR_EACH_BATCH(i, share) {
        ASK_AHEAD(x, share, i), ASK_AHEAD(dy, share, i), ASK_AHEAD(dx, share, i);
        values_t values[AT_ONCE], gradients[AT_ONCE];
        IN_BATCH(j) values[j] = load_x(x + place_of(share, i + j)), gradients[j] = load_y(dy + place_of(share, i + j));
        IN_BATCH(j) {
            const values_t gap = values[j] - mean, g = before_activation(result, gradients[j], fma(gap, scale, shift));
            if (i + j < share.count) store_x(dx + place_of(share, i + j), fma(g, scale, -fma(gap, slope, offset)));
        }
    }
}
