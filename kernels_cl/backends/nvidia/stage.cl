{# A kernel that can be a stage of a chain. Its `stage` calls AWAIT before it reads what another kernel may have written. #}
{% extends "backends/nvidia/mma.cl" %}
{% block kernel %}
#define STAGE INLINE void stage(PARAMS, uint group, local Locals *locals, local Fragment *exchange, Progress progress)
#define AWAIT await_earlier_stages(progress)
{% block stage %}{% endblock %}

KERNEL {
    local Locals locals;
    EXCHANGE({{ exchanged }});
    stage(ARGS, get_group_id(0), &locals, exchange, (Progress){0, 0});
}
{% endblock %}
