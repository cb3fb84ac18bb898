{# A part's moments are a float4: a pivot near its values, the sum of their gaps from it, the sum of those squared, and
   their count. No large sums are subtracted, so a mean far above the spread costs no accuracy. #}

// The same moments about another pivot.
INLINE float4 about(float4 part, float pivot) {
    const float gap = part.x - pivot, sum = fma(part.w, gap, part.y);
    return (float4)(pivot, sum, fma(gap, part.y + sum, part.z), part.w);
}

// Both are about the first one's pivot.
INLINE float4 added(float4 first, float4 second) { return (float4)(first.x, first.yzw + second.yzw); }
