{# ptx.py turns this comment into a directive. #}
#define LIMIT_REGISTERS {{ 'asm volatile("// at most %d registers")' % width if profile.inline_ptx }}
