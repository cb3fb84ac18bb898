{# What the norms' kernels share: vectors of WIDTH elements, the gain and the shift, and the activation.
   A work-group is COLUMNS by SLICES work-items, and the SLICES of a column share their statistics. #}
{% from "common/elements.cl" import reader, writer with context %}
{% from "common/activation.cl" import activator with context %}
#define COLUMNS (GROUP_SIZE / SLICES)
typedef float{{ lanes(WIDTH) }} values_t;
typedef union { values_t all; float each[WIDTH]; } Lanes;
{{ reader("load", norm.dtype, "float32", WIDTH, aligned) }}
{{ reader("load_one", norm.dtype, "float32") }}
{{ writer("store", norm.out_dtype, "float32", WIDTH, aligned) }}
{{ writer("store_one", norm.out_dtype, "float32") }}
#define X_PARAMETER global const {{ c_type(norm.dtype) }} *x
#define Y_PARAMETER global {{ c_type(norm.out_dtype) }} *y

// An absent gain or shift is given some other buffer, and never read.
#define AFFINE_PARAMETERS global const {{ c_type(norm.gain_dtype or "float32") }} *gain, \
                          global const {{ c_type(norm.shift_dtype or "float32") }} *shift
{% for name, dtype, otherwise in (("gain", norm.gain_dtype, 1), ("shift", norm.shift_dtype, 0)) %}
{% if dtype %}
{{ reader(name ~ "_of", dtype, "float32", affine_width, aligned) }}
{% else %}
INLINE float {{ name }}_of(global const float *absent) { return {{ otherwise }}; }
{% endif %}
{% endfor %}

typedef struct { float parameters[2]; } Result;
#define RESULT { { as_float((int)FIRST_PARAMETER_BITS), as_float((int)SECOND_PARAMETER_BITS) } }
{{ activator("activate", epilogue, WIDTH, false) }}
{{ activator("activate_one", epilogue, 1, false) }}

INLINE index_t first_of_plane(index_t plane, Sizes sizes) {
    const index_t channel = {{ "plane % CHANNELS" if norm.channels_last else "0" }};
    return (plane - channel) * POSITIONS + channel;
}

INLINE float sum_of(values_t values) {
    Lanes lanes = { values };
    UNROLL for (int half_width = WIDTH / 2; half_width; half_width /= 2)
        UNROLL for (int i = 0; i < half_width; i++) lanes.each[i] += lanes.each[i + half_width];
    return lanes.each[0];
}
