"""A chat template for the tiny tokenizer, and a builder of conversations."""

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<user>{{ message.role }}\n{{ message.content | trim }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<user>assistant\n{% endif %}"
)


def make_conversation(*texts):
    """Return one message per text, with roles that alternate between user and assistant."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
