{# What every GEMM main loop starts from (solvers/common/gemm_view.py): out[row, column] = sum over k of
   a[row, k] * b[column, k], once per group and stride phase. GEMM K may be cut into SPLITS splits,
   each of which then writes a copy of the result of its own. #}
{% from "common/epilogue.cl" import finisher, result_type with context %}
{% from "common/matrix.cl" import addressing, coord_type with context %}
{{ coord_type(view.padding_mode) }}
{{ addressing("a", view.a) }}
{{ addressing("b", view.b) }}
{{ addressing("c", view.out) }}
{{ result_type(epilogue) }}
{{ finisher("finish", epilogue) }}

// The part of the product that one work-group computes.
typedef struct { index_t row, column, group, split, k_begin, k_end; } Block;

// Splits of GEMM K start at multiples of `k_step`. Blocks that read the same pixels are neighbours.
INLINE Block locate_block(Sizes *run_time, uindex_t id, int block_m, int block_n, int k_step) {
    Sizes sizes = *run_time;
    Block block;
{% set phase_first = view.interleaves_phases and not device.is_cpu %}
{% if phase_first %}
    // So are those that fill the same cache lines, which then reach memory whole.
    run_time->phase = sizes.phase = peel(&id, PHASES);
{% endif %}
{% set sides = [("row", "GEMM_M", "block_m"), ("column", "GEMM_N", "block_n")] %}
{% for side, EXTENT, step in (sides | reverse if view.channels_are_n else sides) %}
    block.{{ side }} = peel(&id, CEIL_DIV({{ EXTENT }}, {{ step }})) * {{ step }};
{# With channels last, the groups of a pixel share its cache lines. #}
{% if loop.first == (view.channels_last and not view.pixels_are_k and not device.is_cpu) %}
    block.group = peel(&id, GROUPS);
{% endif %}
{% endfor %}
{% if not phase_first %}
    run_time->phase = sizes.phase = peel(&id, PHASES);
{% endif %}
    block.split = SPLITS == 1 ? 0 : id;
    const index_t split_k = CEIL_DIV(CEIL_DIV(GEMM_K, k_step), SPLITS) * k_step;
    block.k_begin = block.split * split_k;
    block.k_end = min(block.k_begin + split_k, GEMM_K);
    return block;
}

INLINE index_t channel_of(Sizes sizes, Block block, index_t row, index_t column) {
{% set index, EXTENT = ("column", "GEMM_N") if view.channels_are_n else ("row", "GEMM_M") %}
    return block.group * CHANNELS + ({{ EXTENT }} == CHANNELS ? {{ index }} : {{ index }} % CHANNELS);
}

// Where a row of the result starts, in this block's copy.
INLINE Coord result_row(Sizes sizes, Block block, index_t row) {
    Coord coord = c_outer(sizes, block.group, row);
    coord.offset += block.split * SPLIT_STRIDE;
    return coord;
}
