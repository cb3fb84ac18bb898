{# An activation that takes an exponential has too many constants to share the registers with a tile. So where the
   result holds the unrounded value, a kernel stores that, and activates whole runs while they are in its cache. #}
{% from "common/activation.cl" import activator with context %}
{% if early_epilogue != epilogue %}
{% for width in (16, 4, 1) %}
{{ activator("activate_%d" % width, epilogue, width, false) }}
{% endfor %}

// PoCL's vstore16 writes in pieces.
typedef float16 __attribute__((aligned(4), may_alias)) loose_t;

// There are `runs` of `count` elements of the result, `step` apart.
OUT_OF_LINE void activate_runs(Result result, global float *restrict first, index_t count, index_t runs, index_t step) {
    if (step == count) count *= runs, runs = 1;
#define FOR_EACH_VECTOR(p, width, begin, end) \
    NO_UNROLL for (index_t run = 0; run < runs; run++) \
        NO_UNROLL for (global float *p = first + run * step + (begin); p < first + run * step + (end); p += width)
    FOR_EACH_VECTOR(p, 16, 0, count & -16) *(global loose_t *)p = activate_16(result, 0, *(global loose_t *)p);
    if (count % 16 == 0) return;
    FOR_EACH_VECTOR(p, 4, count & -16, count & -4) vstore4(activate_4(result, 0, vload4(0, p)), 0, p);
    FOR_EACH_VECTOR(p, 1, count & -4, count) *p = activate_1(result, 0, *p);
}
{% else %}
#define activate_runs(result, first, count, runs, step) (void)0
{% endif %}
