// The mean of a box along one axis, at the same cost for any box: each step adds the element that enters, less the one
// that leaves. Lines are never cut, so that every sum rounds as SciPy's does.
//
// The array is OUTER x EXTENT_L x INNER. A work-item takes VECTORS vectors of adjacent lines; a row's last item takes
// the rest as well, and its last vector overlaps the one before. With `by_pixel`, INNER is at most WIDTH and one
// vector holds all its lines. Its spare lanes reach into the next pixel, which the next step writes again.
{% from "common/elements.cl" import fetched, stored %}
{% include "common/filter_elements.cl" %}

INLINE acc_v load(global const source_t *from) {
    return convert_{{ c_type(accumulator, WIDTH) }}({{ fetched("from", source_dtype, WIDTH, false) }});
}

INLINE void store(global result_t *to, acc_v sums, Sizes sizes) {
    {{ stored("as_results(finished(sums, TAPS_L))", "to", result_dtype, WIDTH, false) }}
}

// These two touch no other pixel.
INLINE acc_v read(global const source_t *lines, index_t at, index_t column, acc_v fills, Sizes sizes) {
    if (at < 0) return fills;
    lines += at * INNER + column;
{% if by_pixel %}
    return (acc_v)({{ listed("lines[min((index_t)#, INNER - 1)]", range(WIDTH)) }});
{% else %}
    return load(lines);
{% endif %}
}

INLINE void write(global result_t *to, acc_v sums, Sizes sizes) {
{% if by_pixel %}
    result_t lanes[WIDTH];
    vstore{{ WIDTH }}(as_results(finished(sums, TAPS_L)), 0, lanes);
    NO_UNROLL for (index_t lane = 0; lane < INNER; lane++) to[lane] = lanes[lane];
{% else %}
    store(to, sums, sizes);
{% endif %}
}

INLINE index_t place_of(index_t step, Sizes sizes) { return extended(step - BEFORE_L, EXTENT_L, MODE_L); }

#define FOR_EACH_VECTOR(v, column) \
    for (index_t v = 0, column = left; v < vectors; v++, column = min(column + WIDTH, INNER - WIDTH))

KERNEL void running_sum(global const source_t *restrict source, global const acc_t *restrict table,
                        global result_t *restrict result, Sizes sizes) {
    FOR_EACH_ITEM(item, OUTER * BLOCKS) {
        uindex_t outer = item;
        const index_t block = peel(&outer, BLOCKS), left = block * VECTORS * WIDTH;
        const index_t vectors = VECTORS == 1 || block + 1 < BLOCKS ? VECTORS : CEIL_DIV(INNER - left, WIDTH);
        global const source_t *lines = source + outer * EXTENT_L * INNER;
        global result_t *means = result + outer * EXTENT_L * INNER;
        const acc_v fills = (acc_v)({{ listed("FILL(table, left + #)", range(WIDTH)) }});
        acc_v sums[VECTORS == 1 ? 1 : 2 * VECTORS];
        FOR_EACH_VECTOR(v, column) sums[v] = 0;
        NO_UNROLL for (index_t tap = 0; tap < TAPS_L; tap++) {
            const index_t at = place_of(tap, sizes);
            FOR_EACH_VECTOR(v, column) sums[v] += read(lines, at, column, fills, sizes);
        }
        NO_UNROLL for (index_t step = 0; step < EXTENT_L;) {
{% if VECTORS == 1 %}
            // Away from the edges, the loads of many steps are under way at once.
            if (step >= BEFORE_L && step + AHEAD + TAPS_L - BEFORE_L < EXTENT_L) {
                global const source_t *leaving = lines + (step - BEFORE_L) * INNER + left;
                acc_v changes[AHEAD];
                UNROLL for (int i = 0; i < AHEAD; i++)
                    changes[i] = load(leaving + (i + TAPS_L) * INNER) - load(leaving + i * INNER);
                UNROLL for (int i = 0; i < AHEAD; i++) {
                    store(means + step++ * INNER + left, sums[0], sizes);
                    sums[0] += changes[i];
                }
                continue;
            }
{% endif %}
            const index_t leaving = place_of(step, sizes), entering = place_of(step + TAPS_L, sizes);
            FOR_EACH_VECTOR(v, column) {
                write(means + step * INNER + column, sums[v], sizes);
                sums[v] += read(lines, entering, column, fills, sizes) - read(lines, leaving, column, fills, sizes);
            }
            step++;
        }
    }
}
