{# Defines `before_activation(result, dy, x)`: the gradient of x, from that of its activation. Ties go as in PyTorch. #}
{% from "common/exponentials.cl" import exponentials, polynomial with context %}
{% set activation = epilogue.activation %}
{% if activation in ("mish", "swish", "gelu") %}
{{ exponentials("quick", WIDTH) }}
{% endif %}
INLINE values_t before_activation(Result result, values_t dy, values_t x) {
    const values_t zero = 0, one = 1;
{% for parameter in epilogue.parameter_names %}
    const values_t {{ parameter }} = result.parameters[{{ loop.index0 }}];
{% endfor %}
{% if activation == "relu" %}
    return x <= zero ? zero : dy;
{% elif activation == "leaky_relu" %}
    return x > zero ? dy : dy * slope;
{% elif activation == "clip" %}
    return x <= lower || x >= upper ? zero : dy;
{% elif activation == "elu" %}
    return x <= zero ? dy * alpha * exp(x) : dy;
{% elif activation == "hswish" %}
    return x <= -shift ? zero : dy * scale * (x < shift ? 2 * x + shift : 2 * shift);
{% elif activation == "mish" %}
    // tanh(log(1 + e)) is n / (n + 2).
    const values_t most = 20, e = quick_exp2_plus((x < most ? x : most) * M_LOG2E_F, -0.0f), n = e * (e + 2);
    const values_t share = quick_divide(one, n + 2);
    return x > threshold ? dy : dy * (n + 4 * x * (e * (e + 1) * share)) * share;
{% elif activation == "hard_sigmoid" %}
    x = x * scale + shift;
    return x > zero && x < one ? dy * scale : zero;
{% elif activation == "swish" %}
    const values_t gate = quick_divide(one, quick_exp2_plus(slope * -M_LOG2E_F * x, 1));
    return dy * gate * (one + slope * x * (one - gate));
{% elif activation == "gelu" %}
    // The normal distribution's tail from its density, within 1e-7: Abramowitz and Stegun, 26.2.17.
    const values_t density = quick_exp2_plus(x * x * (-0.5f * M_LOG2E_F), -0.0f) * 0.39894228f;
    const values_t t = quick_divide(one, one + 0.2316419f * fabs(x));
    {{ polynomial("ratio", "t", "values_t", (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.31938153)) }}
    const values_t tail = density * t * ratio;
    return dy * ((x < zero ? tail : one - tail) + x * density);
{% else %}
    return dy;
{% endif %}
}
