{# Defines `name(x)`: the activation before a convolution, on `width` values. Its parameters are compiled in. #}
{% from "common/activation.cl" import activator with context %}
{% macro input_activator(name, width) %}
{% set dtype = input_activation.activation_dtype %}
typedef struct { {{ c_type(dtype) }} parameters[2]; } {{ name }}_terms;
#define Result {{ name }}_terms
{{ activator(name ~ "_with", input_activation, width, false) }}
#undef Result
INLINE {{ c_type(dtype, width) }} {{ name }}({{ c_type(dtype, width) }} x) {
    const {{ name }}_terms terms = { { {{ (input_parameters or [0]) | map("literal", dtype) | join(", ") }} } };
    return {{ name }}_with(terms, 0, x);
}
{% endmacro %}
