{# How wgmma's accumulators leave, through the epilogue, as vectors of STORE_WIDTH neighbours in memory.

   A warp holds 16 rows of each of its blocks. Lane l has the columns 2 * (l % 4) and the next of every eight, in the
   rows l / 4 and l / 4 + 8. That will do for a width of 1 or 2, or for columns dealt as `column_on_line` says.
   Otherwise the store is STAGED, and they change lanes through 1 KiB of local memory for each warp: four lanes trade
   the columns of their row, or ALONG_ROWS four warps trade columns of their block.

   What the epilogue's steps read is copied to local memory while the tile is multiplied: the values of its columns
   for each four warps, and if it HOLDS_RESIDUAL each lane's own vectors of the residuals.

   The kernel defines Tile, Spot, `row_spot`, `column_spot` and `owns`, which says whether a row and a column that exist
   make a result of this block. It gives STORE_BYTES of local memory as `room`. #}
{% from "common/epilogue.cl" import finisher, stepper with context %}
{% from "common/elements.cl" import reader with context %}
{% set per_column = epilogue.steps | reject("in", epilogue.residuals) | list %}
{% set narrow_bias = per_column | selectattr("dtype", "in", HALVES) | first | default(none) %}
{% set held = ["scale", "bias"] + ["residual", "addend"] * HOLDS_RESIDUAL %}
{% set step_width = 1 if ROUNDED else STORE_WIDTH %}
{{ finisher("finish", epilogue, step_width, ACROSS_CHANNELS, true) }}

#define VECTORS (TILE_N / 2 / STORE_WIDTH)
#define FOR_EACH_VECTOR(m, vector) \
    WARP_UNROLL for (int vector = 0; vector < VECTORS; vector++) WARP_UNROLL for (int m = 0; m < WARP_M; m++)
typedef union { {{ c_type("float32", STORE_WIDTH) }} all; float each[STORE_WIDTH]; } Vector;

// Which accumulator is the i-th of a lane's vector.
INLINE int place_of(int vector, int i) {
    if (ALONG_ROWS || STORE_WIDTH == 1) return vector * STORE_WIDTH + i;
    return (vector / 2 * STORE_WIDTH / 2 + i / 2) * 4 + vector % 2 * 2 + i % 2;
}

INLINE Vector vector_of(const acc_t *accumulators, int vector) {
    Vector values;
    UNROLL for (int i = 0; i < STORE_WIDTH; i++) values.each[i] = accumulators[place_of(vector, i)];
    return values;
}

// The row in its block, and the column, where a lane's vector starts.
INLINE uint2 start_of(int vector) {
    const uint id = get_local_id(0) % 128, row = id / 32 * 16 + id % 32 / 4;
{% if ALONG_ROWS %}
    const uint place = (vector * 128 + id) * STORE_WIDTH;
    return (uint2)(id * STORE_WIDTH % 64, place / 64);
{% elif STORE_WIDTH == 1 %}
    return (uint2)(row + vector / 2 % 2 * 8, vector / 4 * 8 + id % 4 * 2 + vector % 2);
{% else %}
    return (uint2)(row + vector % 2 * 8, (vector / 2 * 4 + id % 4) * STORE_WIDTH);
{% endif %}
}

INLINE Spot spot_of(Sizes sizes, Tile tile, int m, int vector) {
    const Spot a = row_spot(sizes, tile, block_of(get_local_id(0) / 32, m), start_of(vector).x);
    const Spot b = column_spot(sizes, tile, start_of(vector).y);
    const bool is_own = owns(tile, block_of(get_local_id(0) / 32, m), start_of(vector).x, a, b);
    return (Spot){ a.offset + b.offset, b.channel, is_own && a.exists & b.exists };
}

{% if STAGED and not ROUNDED %}
{% include "nvidia/tile_staging.cl" %}
{% endif %}
{% if MOMENTS %}
{% include "nvidia/tile_moments.cl" %}
{% endif %}

{% if epilogue.steps %}
typedef struct {
{% for step in per_column %}
    local float *{{ step.kind }};
{% endfor %}
{% for step in epilogue.residuals %}
    {{ "local" if HOLDS_RESIDUAL else "global const" }} {{ c_type(step.dtype) }} *{{ step.kind }};
{% endfor %}
} Terms;
{{ stepper("apply_steps", epilogue, step_width, ACROSS_CHANNELS, true, "Terms", held) }}

INLINE Terms terms_in(local uchar *room, Result result) {
    local float *const columns = (local float *)(room + STAGED * WARPS_M * 1024);
    Terms terms;
{% for step in per_column %}
    terms.{{ step.kind }} = columns + ({{ loop.index0 }} * WARPS_M / 4 + get_local_id(0) / 128) * TILE_N;
{% endfor %}
{% for step in epilogue.residuals %}
{% if HOLDS_RESIDUAL %}
    terms.{{ step.kind }} = {{ loop.index0 }} * TILE_M * TILE_N
        + (local {{ c_type(step.dtype) }} *)(columns + {{ per_column | length }} * WARPS_M / 4 * TILE_N);
{% else %}
    terms.{{ step.kind }} = result.{{ step.kind }};
{% endif %}
{% endfor %}
    return terms;
}

INLINE uint held_place(int m, int vector) {
    return ((m * VECTORS + vector) * WARPS_M * 32 + (uint)get_local_id(0)) * STORE_WIDTH;
}
{% endif %}

{% if narrow_bias %}
// A copy takes a whole word, so a 16-bit bias arrives in one half of its place. Each work-item widens what it copied.
{{ reader("read_narrow_bias", narrow_bias.dtype, "float32", space="private") }}
INLINE void widen_bias(local float *bias, Sizes sizes, Tile tile) {
    UNROLL for (uint first = 0; first < TILE_N; first += 128) {
        const uint column = first + get_local_id(0) % 128, channel = column_spot(sizes, tile, column).channel;
        if (column >= TILE_N) continue;
        const ushort bits = as_uint(bias[column]) >> channel % 2 * 16;
        bias[column] = read_narrow_bias(&bits);
    }
}
{% endif %}

INLINE void start_tile(acc_t accumulators[WARP_M][TILE_N / 2], Result result, Sizes sizes, Tile tile,
                       local uchar *room) {
    FOR_EACH_ACCUMULATOR(m, i) accumulators[m][i] = 0;
{% if epilogue.steps %}
    const Terms terms = terms_in(room, result);
{% if per_column %}
    sync_four_warps();
    UNROLL for (uint first = 0; first < TILE_N; first += 128) {
        const uint column = first + get_local_id(0) % 128;
        const index_t channel = column_spot(sizes, tile, min(column, TILE_N - 1u)).channel;
{% for step in per_column %}
        if (column < TILE_N)
{% if step == narrow_bias %}
            copy_word_async(terms.bias + column, result.bias + (channel & ~1), 2 + (channel & 1) * 2);
{% else %}
            copy_async4(shared_address((local uchar *)(terms.{{ step.kind }} + column)),
                        result.{{ step.kind }} + channel, true);
{% endif %}
{% endfor %}
    }
{% endif %}
{% if HOLDS_RESIDUAL %}
    FOR_EACH_VECTOR(m, vector) {
        const Spot spot = spot_of(sizes, tile, m, vector);
{% for step in epilogue.residuals %}
        copy_async{{ STORE_WIDTH * size_of(step.dtype) }}(
            shared_address((local uchar *)(terms.{{ step.kind }} + held_place(m, vector))),
            result.{{ step.kind }} + (spot.exists ? spot.offset : 0), spot.exists);
{% endfor %}
    }
{% endif %}
    commit_copies();
{% endif %}
}

{% if ROUNDED %}
{% include "nvidia/tile_rounding.cl" %}
{% else %}
INLINE Vector stepped(acc_t *accumulators, Result result, local uchar *room, Spot spot, int m, int vector) {
    {{ "stage(accumulators, vector, (local float *)room);" * STAGED }}
    Vector values = vector_of(accumulators, vector);
{% if epilogue.steps %}
    values.all = apply_steps(terms_in(room, result), HOLDS_RESIDUAL ? held_place(m, vector) : spot.offset,
                             start_of(vector).y, values.all, HOLDS_RESIDUAL || spot.exists);
{% elif epilogue.factor != 1 %}
    values.all = finish_steps(result, spot.offset, spot.channel, values.all, spot.exists);
{% endif %}
    return values;
}
{% endif %}

INLINE void store_tile(acc_t accumulators[WARP_M][TILE_N / 2], Result result, Sizes sizes, Tile tile,
                       local uchar *room{{ ", Warp warp" * (MOMENTS or ROUNDED) }}
                       {{- ", Moments *moments" * MOMENTS }}) {
    FOR_EACH_ACCUMULATOR(m, i) pin_accumulator(&accumulators[m][i]);
    {{ "AWAIT_COPIES(0);" if epilogue.steps else "" }}
    {{ "widen_bias(terms_in(room, result).bias, sizes, tile);" if narrow_bias else "" }}
    {{ "sync_four_warps();" if per_column else "" }}
{% if ROUNDED %}
    store_rounded(accumulators, result, sizes, tile, room, warp);
{% else %}
{% set reads_first = epilogue.residual and not HOLDS_RESIDUAL %}
{% if reads_first %}
    // In place, before any store: there the residual's loads overlap, where between the stores each would be awaited.
    FOR_EACH_VECTOR(m, vector) {
        const Vector values = stepped(accumulators[m], result, room, spot_of(sizes, tile, m, vector), m, vector);
        UNROLL for (int i = 0; i < STORE_WIDTH; i++) accumulators[m][place_of(vector, i)] = values.each[i];
    }
{% endif %}
{% if MOMENTS %}
    Rows rows[2][WARP_M];
    WARP_UNROLL for (int vector = 0; vector < 2; vector++)
        WARP_UNROLL for (int m = 0; m < WARP_M; m++) {
            const Spot spot = row_spot(sizes, tile, block_of(get_local_id(0) / 32, m), start_of(vector).x);
            rows[vector][m] = take_rows(warp, moments, spot.exists, room);
        }
{% endif %}
    FOR_EACH_VECTOR(m, vector) {
        const Spot spot = spot_of(sizes, tile, m, vector);
        const Vector values = {{ "vector_of(accumulators[m], vector)" if reads_first
                                 else "stepped(accumulators[m], result, room, spot, m, vector)" }};
{% if MOMENTS %}
        const uint4 rounded = rounded_results(finish_activate(result, spot.channel, values.all));
        if (spot.exists) *(global uint4 *)(result.out + spot.offset) = rounded;
        add_rows(warp, moments, vector / 2, rows[vector % 2][m], rounded, room);
{% else %}
        if (spot.exists) finish_last(result, spot.offset, spot.channel, values.all);
{% endif %}
    }
    {{ "centre(moments);" if MOMENTS else "" }}
{% endif %}
}
