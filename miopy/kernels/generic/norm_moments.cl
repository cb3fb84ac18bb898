{# moments[image][split][channel] = (pivot, sum of x - pivot, sum of its squares, count), with a pivot near the mean. #}
{% include "generic/norm_elements.cl" %}
{% include "generic/norm_planes.cl" %}
{% include "generic/norm_spread.cl" %}

KERNEL void norm_moments(global const x_t *x, global float *moments, Sizes sizes) {
    local Partial meeting[GROUP_SIZE];
    const Share share = share_of(sizes);
    // Means are kept as offsets from the plane's first element, where they are rounded less.
    const affine_t origin = load_{{ "" if channels_last else "one_" }}x_if(x + share.origin, share.exists);
    // Sums are taken about each lane's first element, which is near the mean.
    const values_t pivot = load_x_if(x + share.first, share.count > 0);
    values_t sum = 0, squares = 0;
    FOR_EACH_BATCH(i, share) {
        ASK_AHEAD(x, share, i);
        values_t values[AT_ONCE];
        IN_BATCH(j) values[j] = load_x(x + place_of(share, i + j));
        IN_BATCH(j) {
            const values_t gap = values[j] - pivot;
            sum += gap, squares = fma(gap, gap, squares);
        }
    }
    const values_t offset = sum * (1.0f / max(share.count, 1)), mean = pivot - origin + offset;
    squares -= offset * sum;
{% if channels_last %}
    Partial own = { mean, squares, share.count };
{% else %}
    const float centre = sum_of(mean) / WIDTH;
    const values_t gap = mean - centre;
    Partial own = { centre, sum_of(squares + gap * gap * (float)share.count), share.count * WIDTH };
    FOR_EACH_LEFT_OVER(at, share) {
        const Partial one = { load_one_x(x + at) - origin, 0, 1 };
        own = merged(own, one);
    }
{% endif %}
    own = merged_over(meeting, own, share.slice, SLICES, SLICE_DISTANCE);
    if (!share.exists || share.slice) return;
    const affine_t rounded = origin + own.mean, lost = origin - rounded + own.mean;
    const Affine pivots = { rounded }, sums = { lost * own.count }, all_squares = { own.squares + lost * sums.all };
    UNROLL for (int i = 0; i < VECTOR_CHANNELS; i++)
        ((global float4 *)moments)[share.entry + i] =
            (float4)(pivots.each[i], sums.each[i], all_squares.each[i], own.count);
}
