{# The innermost loop of the CPU's dense kernels: TILE_M x TILE_VECTORS vectors of accumulators that stay in registers,
   while one word of each of TILE_M rows is broadcast and multiplied with the vectors of a panel. A word is one element,
   or the DOT elements that a dot-product instruction takes, or a whole vector of GEMM K, whose accumulators' lanes then
   remain to be added up (solvers/cpu/register_tile.py). #}
{% from "common/elements.cl" import multiply_add with context %}
{% from "cpu/x86.cl" import dot_product with context %}

{# `source_in_rows` says which operand the rows hold; the panel holds the other. A row's words are `row_step` apart. #}
{% macro register_tile(arithmetic, row_space, panel_space, source_in_rows=true, row_step=1) %}
#define DOT {{ arithmetic.word_elements }}
{% if arithmetic.lanes > 1 %}
#define PANEL TILE_VECTORS
typedef {{ c_type(arithmetic.word, WIDTH) }} __attribute__((aligned({{ size_of(arithmetic.word) }}))) word_t;
{% else %}
#define PANEL (TILE_VECTORS * WIDTH)
typedef {{ c_type(arithmetic.word) }} word_t;
{% endif %}
typedef {{ c_type(arithmetic.word, WIDTH) }} word_v;
typedef {{ c_type(arithmetic.accumulator, WIDTH) }} acc_v;
// Words are read from memory that was written as elements.
typedef word_t __attribute__((may_alias, aligned({{ size_of(arithmetic.source) }}))) any_word_t;
{% if arithmetic.instruction %}
{{ dot_product("multiply_add", arithmetic.instruction, WIDTH) }}
{% else %}
{{ multiply_add("multiply_add", arithmetic.accumulator, WIDTH) }}
{% endif %}

#define FOR_EACH_ACCUMULATOR(m, v) UNROLL for (int m = 0; m < TILE_M; m++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)

{% set parameters -%}
acc_v accumulators[TILE_M][TILE_VECTORS], {{ row_space }} const any_word_t *rows[TILE_M],
    {{ panel_space }} const word_t *panel
{%- endset %}
INLINE void accumulate_word({{ parameters }}, long k) {
    word_v vectors[TILE_VECTORS];
{% set vector = "panel[k * PANEL + v]" if arithmetic.lanes > 1 else "vload%d(v, panel + k * PANEL)" % WIDTH %}
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) vectors[v] = {{ vector }};
{% if device.is_intel_cpu %}
    // A panel outgrows the first cache, and the core's own prefetcher does not keep up.
    UNROLL for (int i = 0; i < PANEL; i += LINE(panel)) __builtin_prefetch(panel + (k + 8) * PANEL + i, 0, 3);
{% endif %}
    UNROLL for (int m = 0; m < TILE_M; m++) {
        const word_v word = rows[m][k * {{ row_step }}];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
{% set factors = "word, vectors[v]" if source_in_rows != arithmetic.weights_first else "vectors[v], word" %}
            accumulators[m][v] = multiply_add({{ factors }}, accumulators[m][v]);
    }
}

// Four must divide the count, or a compiler may unroll the loop whole and then spill its invariant loads.
INLINE void accumulate_between({{ parameters }}, long first, long end) {
{% if device.driver_family == "PoCL" %}
    // Its LLVM spills accumulators if a short loop is unrolled by hand.
    _Pragma("unroll 4") for (long k = first; k < end; k++) accumulate_word(accumulators, rows, panel, k);
{% else %}
    NO_UNROLL for (long k = first; k < end; k += 4)
        UNROLL for (int i = 0; i < 4; i++) accumulate_word(accumulators, rows, panel, k + i);
{% endif %}
}

INLINE void accumulate({{ parameters }}, long words) {
    accumulate_between(accumulators, rows, panel, 0, words & -4);
    NO_UNROLL for (long k = words & -4; k < words; k++) accumulate_word(accumulators, rows, panel, k);
}
{% endmacro %}
