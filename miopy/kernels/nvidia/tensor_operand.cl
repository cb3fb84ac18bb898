{# Brings one operand's tiles to local memory for gemm_tensor.cl.

   A tile is lines of 128 bytes, in chunks of 16. Chunk c of line l lies at place c ^ (l % 8), so that eight lines'
   chunks fall in different banks. A line runs along GEMM K; in a transposed tile it runs along the outer index,
   and each 64 outer indices make a block of TILE_K lines.

   An operand whose memory has aligned pieces of 4 to 16 bytes is copied in the background, STAGES - 1 tiles ahead.
   Any other is gathered: read one element at a time into registers, converted, and written a tile later. #}
{% from "common/elements.cl" import reader, words_of with context %}
{% from "common/matrix.cl" import loader with context %}

{# An expression: four words as the tensor cores are to read them. #}
{% macro rounded(words, dtype) -%}
{{ ("rounded4_to_tf32(%s)" if dtype == "float32" else "%s") % words }}
{%- endmacro %}

{% macro operand(name, matrix, TILE, EXTENT, mode) %}
{% set NAME = name | upper %}
#define {{ NAME }}_TILE_BYTES ({{ TILE }} * 128)
#define {{ NAME }}_SLOTS {{ "STAGES" if mode.piece else "(STAGES < 2 ? STAGES : 2)" }}
// A work-item takes one piece of every {{ NAME }}_LINE_STEP-th line.
#define {{ NAME }}_PIECE {{ mode.piece or 16 }}
#define {{ NAME }}_PER_PIECE ({{ NAME }}_PIECE * TILE_K / 128)
{% if mode.items_along_outer %}
// Neighbouring items take neighbouring lines, since those are neighbours in global memory.
#define {{ NAME }}_LINE_ITEMS {{ mode.items_along_outer }}
#define {{ NAME }}_CHUNK_STEP (GROUP_SIZE / {{ NAME }}_LINE_ITEMS)
#define {{ NAME }}_CHUNKS (8 / {{ NAME }}_CHUNK_STEP)
#define {{ NAME }}_LINE_STEP {{ NAME }}_LINE_ITEMS
INLINE uint {{ name }}_line(int load) {
    return (uint)get_local_id(0) % {{ NAME }}_LINE_ITEMS + load * {{ NAME }}_LINE_STEP;
}
INLINE uint {{ name }}_byte(int chunk) {
    return ((uint)get_local_id(0) / {{ NAME }}_LINE_ITEMS + chunk * {{ NAME }}_CHUNK_STEP) * 16;
}
{% else %}
#define {{ NAME }}_CHUNKS 1
#define {{ NAME }}_LINE_STEP (GROUP_SIZE * {{ NAME }}_PIECE / 128)
INLINE uint {{ name }}_line(int load) {
    return (uint)get_local_id(0) / (128 / {{ NAME }}_PIECE) + load * {{ NAME }}_LINE_STEP;
}
INLINE uint {{ name }}_byte(int chunk) { return (uint)get_local_id(0) % (128 / {{ NAME }}_PIECE) * {{ NAME }}_PIECE; }
{% endif %}
#define {{ NAME }}_LINES {{ "TILE_K" if mode.transposed else TILE }}
#define {{ NAME }}_LOADS CEIL_DIV({{ NAME }}_LINES, {{ NAME }}_LINE_STEP)
#define {{ NAME }}_COORDS {{ "(%s / 64)" % TILE if mode.transposed else NAME ~ "_LOADS" }}

INLINE bool {{ name }}_has_line(int load) {
    return (load + 1) * {{ NAME }}_LINE_STEP <= {{ NAME }}_LINES || {{ name }}_line(load) < {{ NAME }}_LINES;
}

INLINE uint {{ name }}_place(int load, int chunk) {
    // Stepping by a multiple of eight lines leaves the swizzle as it is, which the compiler cannot tell.
    const uint line = {{ name }}_line({{ NAME }}_LINE_STEP % 8 ? load : 0);
    return line * 128 + ({{ name }}_byte(chunk) ^ line % 8 * 16)
        + ({{ NAME }}_LINE_STEP % 8 ? 0 : load * {{ NAME }}_LINE_STEP * 128);
}

typedef struct {
    Coord outer[{{ NAME }}_COORDS];
    bool exists[{{ NAME }}_COORDS];
{% if not mode.piece %}
    {{ c_type(mode.held) }} held[{{ NAME }}_CHUNKS][{{ NAME }}_LOADS][{{ NAME }}_PER_PIECE];
{% endif %}
} {{ name }}_state_t;

// Past the matrix's edge it is read again from its start; those products are never stored. Reading one piece over and
// over instead would queue up at one slice of the cache. So would a copy that comes round to its own tile, and so that
// is left out.
INLINE void {{ name }}_locate({{ name }}_state_t *state, Sizes sizes, index_t group, index_t first) {
    UNROLL for (int i = 0; i < {{ NAME }}_COORDS; i++) {
{% if mode.transposed %}
        uindex_t outer = first + i * 64 + {{ name }}_byte(0) / 2;
{% else %}
{% set dealt_width = "STORE_WIDTH" if name == "b" and DIRECT_STORE else 1 %}
        uindex_t outer = first + column_on_line({{ name }}_line(i), {{ dealt_width }});
{% endif %}
        state->exists[i] = {{ EXTENT }} {{ "%% %s == 0" % TILE if mode.transposed else ">= " ~ TILE }}
            || outer < {{ EXTENT }};
        if (outer >= {{ EXTENT }}) outer %= {{ EXTENT }};
        state->outer[i] = {{ name }}_outer(sizes, group, outer);
    }
}

{% if mode.piece %}
INLINE void {{ name }}_copy(shared_t to, global const {{ name }}_t *p, Sizes sizes, Coord coord, index_t first_k) {
    const bool wanted = (WHOLE_TILES || first_k < GEMM_K) & {{ name }}_inside(sizes, coord);
    copy_async{{ mode.piece }}(to, p + {{ name }}_offset(sizes, coord), wanted);
}

// Starts the copy of the tile at `first_k`.
INLINE void {{ name }}_fetch({{ name }}_state_t *state, shared_t tile, global const {{ name }}_t *p, Sizes sizes,
                             index_t first_k) {
    UNROLL for (int load = 0; load < {{ NAME }}_LOADS; load++) {
        if (!{{ name }}_has_line(load)) break;
        const index_t k = {{ "%s_line(load)" % name if mode.transposed else "%s_byte(0) * TILE_K / 128" % name }};
        const Coord inner = {{ name }}_k_coord(sizes, first_k, k);
{% if mode.transposed %}
        UNROLL for (int block = 0; block < {{ NAME }}_COORDS; block++)
            if (state->exists[block])
                {{ name }}_copy(tile + block * 8192 + {{ name }}_place(load, 0), p, sizes,
                                join(state->outer[block], inner), first_k + k);
{% else %}
        if (state->exists[load])
            {{ name }}_copy(tile + {{ name }}_place(load, 0), p, sizes, join(state->outer[load], inner), first_k + k);
{% endif %}
    }
}

{% if mode.dtype == "float32" %}
{% set words = mode.piece // 4 %}
// wgmma reads a tile where it lies, so each work-item rounds the pieces that it has copied there.
INLINE void {{ name }}_round(local uchar *tile) {
    UNROLL for (int load = 0; load < {{ NAME }}_LOADS; load++) {
        if (!{{ name }}_has_line(load)) break;
        local {{ c_type("uint32", words) }} *piece =
            (local {{ c_type("uint32", words) }} *)(tile + {{ name }}_place(load, 0));
        union { {{ c_type("uint32", words) }} all; uint each[{{ words }}]; } bits = { *piece };
        UNROLL for (int i = 0; i < {{ words }}; i++) bits.each[i] = rounded_to_tf32(bits.each[i]);
        *piece = bits.all;
    }
}
{% endif %}
{% else %}
{{ loader(name ~ "_load", name, matrix, mode.held) }}
{{ words_of(name ~ "_words", mode.dtype, mode.held) }}

// Reads the tile at `first_k` into registers.
INLINE void {{ name }}_gather({{ name }}_state_t *state, global const {{ name }}_t *p, Sizes sizes, index_t first_k) {
    UNROLL for (int chunk = 0; chunk < {{ NAME }}_CHUNKS; chunk++) {
        const index_t k = {{ name }}_byte(chunk) * TILE_K / 128;
{% if mode.steady_chunk %}
        // A chunk lies on one axis of GEMM K: one check of the padding serves it, and its offsets are constants.
        const Coord inner = {{ name }}_k_coord(sizes, first_k, k);
        UNROLL for (int load = 0; load < {{ NAME }}_LOADS; load++) {
            const Coord coord = join(state->outer[load], inner);
            const bool wanted = {{ name }}_has_line(load) & {{ name }}_inside(sizes, coord);
            global const {{ name }}_t *first = p + {{ name }}_offset(sizes, coord);
            UNROLL for (int i = 0; i < {{ NAME }}_PER_PIECE; i++)
                state->held[chunk][load][i] =
                    {{ name }}_load_read_if(first + i * {{ NAME }}_INNER{{ matrix.inner.axes | length - 1 }}_STRIDE,
                                                             wanted & (WHOLE_TILES
                                                                     || first_k + k + (WHOLE_CHUNKS ? 0 : i) < GEMM_K));
        }
{% else %}
        UNROLL for (int i = 0; i < {{ NAME }}_PER_PIECE; i++) {
            const Coord inner = {{ name }}_inner(sizes, first_k + k + i);
            UNROLL for (int load = 0; load < {{ NAME }}_LOADS; load++) {
                const bool wanted = {{ name }}_has_line(load) & (WHOLE_TILES || first_k + k + i < GEMM_K);
                state->held[chunk][load][i] = {{ name }}_load(p, sizes, join(state->outer[load], inner), wanted);
            }
        }
{% endif %}
    }
}

INLINE void {{ name }}_stage(const {{ name }}_state_t *state, local uchar *tile) {
    UNROLL for (int chunk = 0; chunk < {{ NAME }}_CHUNKS; chunk++)
        UNROLL for (int load = 0; load < {{ NAME }}_LOADS; load++)
            if ({{ name }}_has_line(load))
                *(local uint4 *)(tile + {{ name }}_place(load, chunk)) =
                    {{ rounded(name ~ "_words(state->held[chunk][load])", mode.dtype) }};
}
{% endif %}

// The row that a lane names to load the matrix at `outer` and `chunk` of GEMM K: both count in eights.
INLINE uint {{ name }}_matrix_row(uint outer, uint chunk) {
    const uint row = get_local_id(0) % 8;
{% if mode.transposed %}
    return outer / 8 * 8192 + (chunk * 8 + row) * 128 + (outer % 8 ^ row) * 16;
{% else %}
    return (outer * 8 + row) * 128 + (chunk ^ row) * 16;
{% endif %}
}
INLINE uint4 {{ name }}_load_matrices(Warp warp, shared_t row) {
    const uint4 words = load_matrices{{ "_transposed" if mode.transposed else "" }}(warp, row);
    return {{ rounded("words", mode.dtype) if mode.piece else "words" }};
}
// From one instruction's part of a tile to the next one's.
#define {{ NAME }}_INSTRUCTION_STEP {{ 2048 if mode.transposed else 32 }}
{% endmacro %}
