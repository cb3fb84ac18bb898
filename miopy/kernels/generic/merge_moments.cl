// Merges parts[image][PARTS][CHANNELS] into moments[image][CHANNELS], always in the same order.
//
// A work-group takes GROUP_SIZE / SLICES channels of an image, and SLICES work-items share each one's parts.
{% include "common/moment_parts.cl" %}
typedef float4 Partial;
#define ACROSS (GROUP_SIZE / SLICES)

INLINE float4 merged(float4 first, float4 second) {
    const float pivot = first.x + (second.x - first.x) * native_divide(second.w, fmax(first.w + second.w, 1.0f));
    return added(about(first, pivot), about(second, pivot));
}
{% include "generic/norm_merging.cl" %}

KERNEL void merge_moments(global const float *restrict parts, global float *restrict moments, Sizes sizes) {
    local float4 meeting[GROUP_SIZE];
    const int slice = get_local_id(0) / ACROSS;
    uindex_t image = get_group_id(0);
    const index_t channel = peel(&image, CEIL_DIV(CHANNELS, ACROSS)) * ACROSS + get_local_id(0) % ACROSS;
    float4 own = 0;
    NO_UNROLL for (index_t first = slice; first < PARTS && channel < CHANNELS; first += 4 * SLICES) {
        float4 some[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const index_t part = first + i * SLICES;
            some[i] = part < PARTS ? vload4((image * PARTS + part) * CHANNELS + channel, parts) : (float4)(0);
        }
        own = merged(own, merged(merged(some[0], some[1]), merged(some[2], some[3])));
    }
    own = merged_over(meeting, own, slice, SLICES, ACROSS);
    if (slice == 0 && channel < CHANNELS) vstore4(own, image * CHANNELS + channel, moments);
}
