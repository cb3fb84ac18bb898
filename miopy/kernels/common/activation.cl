{% from "common/exponentials.cl" import exponentials, polynomial with context %}

{# Defines `name(result, channel, x)`. The comparisons are written so that a NaN falls through them. #}
{% macro activator(name, epilogue, width, across_channels) %}
{% set value_t = c_type(epilogue.activation_dtype, width) %}
{% set activation = epilogue.activation %}
{% set quick = epilogue.activation_dtype == "float32" and activation in ("elu", "mish", "swish", "gelu")
               and (device.is_cpu or device.architecture.inline_ptx and activation != "elu") %}
{% if quick %}
{{ exponentials(name, width) }}
{% endif %}
INLINE {{ value_t }} {{ name }}(Result result, index_t channel, {{ value_t }} x) {
    const {{ value_t }} zero = 0, one = 1;
{% if activation == "prelu" and across_channels and width > 1 %}
    const {{ value_t }} slope = vload{{ width }}(0, result.parameters + channel);
{% elif activation == "prelu" %}
    const {{ value_t }} slope = result.parameters[channel];
{% else %}
{% for parameter in epilogue.parameter_names %}
    const {{ value_t }} {{ parameter }} = result.parameters[{{ loop.index0 }}];
{% endfor %}
{% endif %}
{% if activation == "relu" %}
    return x < zero ? zero : x;
{% elif activation in ("leaky_relu", "prelu") %}
    return x > zero ? x : x * slope;
{% elif activation == "clip" %}
    return x < lower ? lower : x > upper ? upper : x;
{% elif activation == "elu" and quick %}
    return x < zero ? alpha * {{ name }}_exp2m1(x * M_LOG2E_F) : x;
{% elif activation == "elu" %}
    return x < zero ? alpha * expm1(x) : x;
{% elif activation == "hswish" %}
    return x * scale * fmax(fmin(x, shift) + shift, zero);
{% elif activation == "mish" and quick %}
    // tanh(log(1 + e)) is n / (n + 2). From 20 on that rounds to 1, and later n would overflow.
    const {{ value_t }} most = 20, e = {{ name }}_exp2_plus((x < most ? x : most) * M_LOG2E_F, -0.0f), n = e * (e + 2);
    return x > threshold ? x : x * {{ name }}_divide(n, n + 2);
{% elif activation == "mish" %}
    return x > threshold ? x : x * tanh(log1p(exp(x)));
{% elif activation == "hard_sigmoid" %}
    x = x * scale + shift;
    return x < zero ? zero : x > one ? one : x;
{% elif activation == "swish" and quick %}
    return {{ name }}_divide(x, {{ name }}_exp2_plus(slope * -M_LOG2E_F * x, 1));
{% elif activation == "swish" %}
    return x / (one + exp(-slope * x));
{% elif activation == "gelu" and quick %}
    // A fit to the logarithm of the normal distribution's tail. It goes on falling where the tail no longer counts.
    const {{ value_t }} distance = fabs(x);
    {{ polynomial("exponent", "distance", value_t, (-2.33495633e-6, 3.37379132e-5, -1.61294348e-4, -1.91702147e-4,
                  7.12686307e-3, -5.25336115e-2, -0.459198282, -1.15110604, -1.0)) }}
    const {{ value_t }} tail = {{ name }}_exp2_plus(exponent, -0.0f);
    return x * (x < zero ? tail : one - tail);
{% elif activation == "gelu" %}
    return x * (one + erf(x * M_SQRT1_2{{ "_F" if epilogue.activation_dtype == "float32" else "" }})) * 0.5f;
{% else %}
    return x;
{% endif %}
}
{% endmacro %}
