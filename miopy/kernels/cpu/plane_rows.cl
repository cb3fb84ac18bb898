{# Copies a row of WIDTH channels into private memory, as vectors across the channels. #}
{% from "cpu/partial_vectors.cl" import readers with context %}
{% from "cpu/transposing.cl" import element_reader with context %}

{# Defines `name(to, tensor, sizes, row, left, span, channels)`, which pads as the problem does and may write three
   vectors too many. `side` is SOURCE or RESULT, whose sizes the tensor has. #}
{% macro row_copier(name, dtype, side, channels_last) %}
{% set pointer = "global const %s *" % c_type(dtype) %}
{{ readers(name ~ "_read", dtype, epilogue.accumulator, WIDTH) }}
{{ "" if channels_last else element_reader(name ~ "_four", dtype, epilogue.accumulator, WIDTH) }}

OUT_OF_LINE void {{ name }}_each(acc_v *to, {{ pointer }}row, Sizes sizes, index_t left, int begin, int end,
                                 index_t channels) {
    NO_UNROLL for (int i = begin; i < end; i++)
        to[i] = {{ name }}_read_some(row + wrap(left + i, {{ side }}_W) * {{ side }}_STRIDE_W, {{ side }}_STRIDE_C,
                                     channels);
}

INLINE void {{ name }}(acc_v *to, {{ pointer }}tensor, Sizes sizes, index_t row, index_t left, int span,
                       index_t channels) {
    const int begin = clamp(-left, (index_t)0, (index_t)span),
              end = clamp({{ side }}_W - left, (index_t)begin, (index_t)span);
{% if channels_last %}
    if (channels >= WIDTH)
        for (int i = begin; i < end; i++) to[i] = {{ name }}_read(tensor + row + (left + i) * {{ side }}_STRIDE_W);
{% else %}
    if (channels >= WIDTH && row + (WIDTH - 1) * {{ side }}_STRIDE_C + {{ side }}_W + 3 <= {{ side }}_ELEMENTS)
        NO_UNROLL for (int i = begin; i < end; i += 4)
            {{ name }}_four(to + i, tensor + row + left + i, {{ side }}_STRIDE_C);
{% endif %}
    else
        {{ name }}_each(to, tensor + row, sizes, left, begin, end, channels);
{% if padding_mode == "zeros" %}
    NO_UNROLL for (int i = 0; i < begin; i++) to[i] = 0;
    NO_UNROLL for (int i = end; i < span; i++) to[i] = 0;
{% else %}
    {{ name }}_each(to, tensor + row, sizes, left, 0, begin, channels);
    {{ name }}_each(to, tensor + row, sizes, left, end, span, channels);
{% endif %}
}
{% endmacro %}
