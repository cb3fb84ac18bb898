{# The one way that accumulators leave a kernel: the epilogue's steps, its factor, its activation, and one rounding.
   The residual may be the result's own buffer, so each element is read just before it is written. #}
{% from "common/activation.cl" import activator with context %}
{% from "common/elements.cl" import converted, fetched, reader, writer with context %}

{# The kernel takes RESULT_PARAMETERS, and gathers them with `const Result result = RESULT;`. #}
{% macro result_type(epilogue) %}
typedef {{ c_type(epilogue.accumulator) }} acc_t;
{% set fields = epilogue.fields %}
typedef struct {
{% for qualifier, dtype, name in fields %}
    global {{ qualifier }}{{ c_type(dtype) }} *{{ name }};
{% endfor %}
} Result;
#define RESULT_PARAMETERS \
{% for qualifier, dtype, name in fields %}
    global {{ qualifier }}{{ c_type(dtype) }} *{{ name }}{{ "" if loop.last else ", \\" }}
{% endfor %}

#define RESULT { {{ fields | map("last") | join(", ") }} }
{% endmacro %}

{# Defines `name(result, offset, channel, sum, exists)`: the steps, for `width` adjacent elements of one channel or
   `across_channels`. Where they do not exist, `offset` is not used. Integers stay exact for as long as they can.
   `result` is a struct of `pointers`, in which those of the `held` kinds of step are to local memory, where a bias is
   wide. #}
{% macro stepper(name, epilogue, width, across_channels, aligned, pointers="Result", held=()) %}
{% set value_t = c_type(epilogue.activation_dtype, width) %}
{% set exact = epilogue.steps[:1] | selectattr("kind", "eq", "bias") | list %}
{% set bias = epilogue.step("bias") %}
{% set widens_bias = bias and bias.dtype in HALVES and "bias" not in held %}
{% macro per_channel(step) -%}
{% if step.kind == "bias" and widens_bias -%}
{{ name }}_bias(result.bias + channel)
{%- else -%}
{{ fetched("result.%s + channel" % step.kind, "float32" if step.dtype in HALVES else step.dtype,
           width if across_channels else 1, aligned, "local" if step.kind in held else "global") }}
{%- endif %}
{%- endmacro %}
{% if widens_bias %}
{{ reader(name ~ "_bias", bias.dtype, epilogue.accumulator, width if across_channels else 1, aligned) }}
{% endif %}
{% for step in epilogue.residuals %}
{{ reader(name ~ "_" ~ step.kind, step.dtype, epilogue.activation_dtype, width, aligned,
          "local" if step.kind in held else "global") }}
{% endfor %}
INLINE {{ value_t }} {{ name }}({{ pointers }} result, index_t offset, index_t channel,
                                {{ c_type(epilogue.accumulator, width) }} sum, bool exists) {
{% for step in exact %}
    sum += {{ per_channel(step) }};
{% endfor %}
    {{ value_t }} value = {{ converted("sum", epilogue.accumulator, epilogue.activation_dtype, width) }};
{% for step in epilogue.steps if step not in exact %}
{% if step in epilogue.residuals %}
    value += {{ name }}_{{ step.kind }}_if(result.{{ step.kind }} + offset, exists);
{% else %}
    value {{ "*=" if step.kind == "scale" else "+=" }} {{ per_channel(step) }};
{% endif %}
{% endfor %}
    return value{{ " * " ~ epilogue.factor | literal(epilogue.activation_dtype) if epilogue.factor != 1 else "" }};
}
{% endmacro %}

{# Defines `name(result, offset, channel, sum)`, the whole epilogue, and its parts: `name_steps`, and then `name_last`,
   which activates and stores. #}
{% macro finisher(name, epilogue, width=1, across_channels=false, aligned=false) %}
{{ stepper(name ~ "_steps", epilogue, width, across_channels, aligned) }}
{{ activator(name ~ "_activate", epilogue, width, across_channels) }}
{{ writer(name ~ "_write", epilogue.dtype, epilogue.activation_dtype, width, aligned) }}
INLINE void {{ name }}_last(Result result, index_t offset, index_t channel,
                            {{ c_type(epilogue.activation_dtype, width) }} value) {
    {{ name }}_write(result.out + offset, {{ name }}_activate(result, channel, value));
}
INLINE void {{ name }}(Result result, index_t offset, index_t channel, {{ c_type(epilogue.accumulator, width) }} sum) {
    {{ name }}_last(result, offset, channel, {{ name }}_steps(result, offset, channel, sum, true));
}
{% endmacro %}
