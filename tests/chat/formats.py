"""Small chat templates, one for each way in which models write their thinking and their calls."""

from functools import cache

from benchmarks.round_trip import processor_of, tokenizer_for
from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update
from tokenmill.output.processor import OutputProcessor


def chat(call="", calls="@", before="", prompt="", tools="{{ tools | tojson }}"):
    """`call` prints the function `f`, at the @ in `calls`. `before` begins an assistant's turn."""
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    return (
        "{% if tools %}<|turn|>tools: " + tools + "<|im_end|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}:"
        "{% if m.role == 'assistant' %}" + before + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + calls.replace("@", loop) + "{% endif %}"
        "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:" + prompt + "{% endif %}"
    )


THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
BARE_VALUE = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
EACH = "{% for k, v in f.arguments | items %}"
NINE = "{{ raise_exception('Ids have nine characters') if c.id | length != 9 }}"
COMMA = "{{ ', ' if not loop.first }}"
OBJECT = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'

QUOTED = (
    "{% macro show(v) %}"
    '{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}"
    "{{ ',' if not loop.first }}{{ k }}:{{ show(x) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ show(x) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HARMONY = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}"
    "{% for t in tools or [] %} {{ t.function.name + ': ' + t.function.description }}{% endfor %}"
    "<|end|>{% for m in messages %}"
    "{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('Not both') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}"
)

CALLING = {
    "Hermes": chat(
        "{{ '\\n' if not loop.first }}<tool_call>\n{{ f | tojson }}\n</tool_call>",
        before=THOUGHT,
        prompt=SWITCH,
    ),
    "Qwen 3.5": chat(
        f"<tool_call>\n<function={{{{ f.name }}}}>\n{EACH}<parameter={{{{ k }}}}>\n{BARE_VALUE}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>\n",
        before=THOUGHT,
        prompt="<think>\n",
    ),
    "GLM": chat(
        f"<tool_call>{{{{ f.name }}}}{EACH}<arg_key>{{{{ k }}}}</arg_key>"
        "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
    ),
    "typed tags": chat(
        f'<｜invoke name="{{{{ f.name }}}}">{EACH}<｜p name="{{{{ k }}}}" '
        'string="{{ v is string | tojson }}">{{ v if v is string else v | tojson }}</｜p>'
        "{% endfor %}</｜invoke>",
        "<｜calls｜>@<｜calls_end｜>",
    ),
    "lines between tags": chat(
        f'<｜invoke name="{{{{ f.name }}}}">\n{EACH}<｜p name="{{{{ k }}}}">'
        "{{ v if v is string else v | tojson }}</｜p>\n{% endfor %}"
        "{{ '\n' if not f.arguments }}</｜invoke>",
        "<｜calls｜>@<｜calls_end｜>",
    ),
    "CDATA": chat(
        f'<function name="{{{{ f.name }}}}">{EACH}<param name="{{{{ k }}}}">'
        "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}</param>{% endfor %}"
        "</function>"
    ),
    "long tags": chat(
        "<｜tool▁call▁begin｜>{{ f.name }}:{{ loop.index0 }}<｜sep｜>{{ f.arguments | tojson }}",
        "@<｜tool▁calls▁end｜>",
    ),
    "Llama 3": chat(
        "{{ raise_exception('One call at most') if not loop.first }}{# <|python_tag|> #}" + OBJECT
    ),
    "Llama 4": chat(OBJECT, "<|python_start|><|python_end|>@"),
    "old Mistral": chat(
        NINE + COMMA + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', "[TOOL_CALLS][@]"
    ),
    "new Mistral": chat(
        NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
    ),
    "Gemma 4": QUOTED
    + chat(
        "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
        before="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        prompt="{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
    ),
    "Python": chat(
        f"{COMMA}{{{{ f.name }}}}({EACH}{COMMA}{{{{ k }}}}={{{{ v | tojson }}}}{{% endfor %}})",
        "<|list|>[@]<|list_end|>",
    ),
    "Seed": chat(
        f"<seed:tool_call>\n<function={{{{ f.name }}}}>\n{EACH}<parameter={{{{ k }}}}>"
        "{{ v | string }}</parameter>\n{% endfor %}</function>\n</seed:tool_call>"
    ),
    "MiniMax": chat(
        f'<invoke name="{{{{ f.name }}}}">\n{EACH}<parameter name="{{{{ k }}}}">'
        "{{ v if v is string else v | tojson }}</parameter>\n{% endfor %}</invoke>\n",
        "{{ '\n' }}<mm:tool_call>\n@</mm:tool_call>",
        before="{{ '\n' }}" + THOUGHT,
        prompt="{{ '\n' }}<think>\n",
    ),
    "Python's quotes": chat(
        f"{COMMA}{{{{ f.name }}}}({EACH}{COMMA}{{{{ k }}}}="
        """{{ "'" + v + "'" if v is string else v }}{% endfor %})""",
        "<|list|>[@]<|list_end|>",
    ),
    "indented": chat(
        COMMA + '{\n  "tool": "{{ f.name }}",\n  "with": '
        "{{ f.arguments | tojson(indent=2) | indent(2) }}\n}",
        "Action:\n[@]",
    )
    .replace("<|im_end|>{% endfor %}", "{{ '<|im_end|>' if not m.tool_calls }}{% endfor %}")
    .replace("{% if add_gen", f"<|turn|>system:{'Act. ' * 30}<|im_end|>{{% if add_gen"),
    "arguments as text": chat("<|call_start|>{{ f.name + '\\n' + f.arguments }}<|call_end|>"),
    "gpt-oss": HARMONY,
}
TEMPLATES = CALLING | {
    "Granite": chat(tools="Call with <|tool_call|> and a list. {{ tools | tojson }}"),
    "no tools printed": chat("<|f|>{{ f.name }}<|sep|>{{ f.arguments | tojson }}", tools=""),
    "Magistral": "{% for m in messages %}[INST]"
    "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
    "{% endfor %}</s>{% endfor %}",
    "Solar": "{% for m in messages %}{{ '<|begin|>assistant<|think|>' ~ m.reasoning ~ '<|end|>' "
    "if m.reasoning }}<|begin|>{{ m.role }}<|content|>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|begin|>assistant' if add_generation_prompt }}",
    "Muse": chat(prompt="{# <|start|>assistant to=self<|message|><|eom|> #}"),
    "Inkling": chat(
        prompt="<|message_model|>{# <|content_thinking|><|content_text|><|end_message|> #}"
    ),
    "Kimi K3": chat(prompt="{{ '<|open|>%s<|sep|>' % 'think' }}{# <|close|> #}"),
    "Hy3": chat(prompt="{{ '<think{}>'.format(':opensource') }}"),
    "K2 Horizon": chat(prompt="<ifm|think>\n"),
    "no thinking": chat(prompt="{{ persona }}"),
}


class Model:
    """A template with its tokenizer and processor."""

    def __init__(self, source, has_tag_tokens=True):
        self.tokenizer = tokenizer_for(source, has_tag_tokens)
        self.processor = processor_of(self.tokenizer)

    def ask(self, **inputs):
        return self.processor.validate(({} if "messages" in inputs else {"prompt": "Hi"}) | inputs)

    def prompt(self, **inputs):
        return self.tokenizer.decode(self.ask(**inputs).request.token_ids)

    def read(self, validated, text, finish_reason="eos"):
        """The deltas, one for each token, and the processor."""
        processor, deltas = OutputProcessor(validated.output, Generation(lambda _: None)), []
        updates = [Update([Token(i)]) for i in self.tokenizer.encode(text)]
        for update in [*updates, Update([], finish_reason)]:
            if not processor.finish_reason:
                deltas.append(processor.process(update))
        return deltas, processor


@cache
def model(name, has_tag_tokens=True):
    return Model(TEMPLATES[name], has_tag_tokens)


def joined(deltas, *fields):
    return tuple("".join(getattr(delta, field) for delta in deltas) for field in fields)
