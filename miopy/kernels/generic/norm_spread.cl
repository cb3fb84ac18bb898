{# A count, a mean, and the sum of squares about that mean. Merging them subtracts no large sums, so a mean far above
   the spread costs no accuracy. #}
typedef struct { affine_t mean, squares; float count; } Partial;

INLINE Partial merged(Partial a, Partial b) {
    const float count = a.count + b.count, weight = b.count / fmax(count, 1.0f);
    const affine_t gap = b.mean - a.mean;
    const Partial both = { a.mean + gap * weight, a.squares + b.squares + gap * (gap * (a.count * weight)), count };
    return both;
}

{% include "generic/norm_merging.cl" %}
