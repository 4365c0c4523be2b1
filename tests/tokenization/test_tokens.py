"""Tokenization of single prompts: special tokens, chat templates and truncation."""

import re
from typing import NamedTuple

import pandas as pd
import pytest
import transformers

from probing import ProbingError
from probing.data.examples import Examples
from probing.data.parsing.cells import build_origin_index
from probing.models.lm_head import get_answer_token_ids
from probing.tokenization.positions import Position
from probing.tokenization.spec import ExtractionSpec
from probing.tokenization.tokens import get_special_token_ids, tokenize_prompts
from tests.helpers import tiny_models

CHAT_TEMPLATE = "{{ bos_token }}<user>{{ messages[0].content }}</s>{% if add_generation_prompt %}A:{% endif %}"


class TokenizedRow(NamedTuple):
    ids: list[int]
    token_indices: list[int]
    is_truncated: bool

    @property
    def selected_ids(self):
        return [self.ids[index] for index in self.token_indices]


def tokenize_row(template, tokenizer=None, position="last", max_tokens=99, chat=False, special_tokens="auto", **fields):
    """Render `fields` into `template`, tokenize the prompt and select the tokens of `position`."""
    spec = ExtractionSpec(template, "claim", False, special_tokens, chat, "2020-02-03", "block_output", position, None)
    examples = Examples(fields=pd.DataFrame([fields], build_origin_index("texts", [0])))
    origins = dict.fromkeys(examples.render_prompts(template, "claim"), ("texts", 0))
    (tokenized,) = tokenize_prompts(
        tokenizer or tiny_models.build_tokenizer(), origins, spec, context_length=max_tokens, with_offsets=True
    )
    (item,) = Position.from_spec(spec).build_items(examples, [tokenized])
    return TokenizedRow(list(item.ids), list(item.token_indices), tokenized.truncated_offsets is not None)


def build_chat_tokenizer(chat_template=CHAT_TEMPLATE):
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.chat_template = chat_template
    return tokenizer


@pytest.mark.parametrize("template", ["{text}", "<s>{text}"])
def test_prompt_has_exactly_one_bos_token(template):
    text_ids = tiny_models.build_tokenizer()("Paris", add_special_tokens=False).input_ids
    assert tokenize_row(template, text="Paris").ids == [0, *text_ids]


@pytest.mark.parametrize(
    "content_expression",
    [
        "messages[0].content",
        "messages[0].content | trim",
        "'[INST] ' + messages[0].content.strip() + ' [/INST]'",
        "messages[0].content.replace('\\n\\n', '\\n')",
    ],
)
@pytest.mark.parametrize("text", ["Paris", "user", "A:\n\nB"])
def test_chat_ids_match_apply_chat_template(content_expression, text):
    tokenizer = build_chat_tokenizer(CHAT_TEMPLATE.replace("messages[0].content", content_expression))
    messages = [{"role": "user", "content": f" Is it\n\nso?\n{text}\n"}]
    row = tokenize_row(" Is it\n\nso?\n{text}\n", tokenizer, "text_mean", chat=True, text=text)
    assert row.ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert row.ids.count(0) == 1
    assert tokenizer.decode(row.selected_ids).split() == text.split()


def test_chat_template_receives_configured_date():
    tokenizer = build_chat_tokenizer("{{ strftime_now('%-d %m %Y') }}" + CHAT_TEMPLATE)
    assert tokenizer.decode(tokenize_row("{text}", tokenizer, chat=True, text="Paris").ids).startswith("3 02 2020<s>")


@pytest.mark.parametrize(
    ("chat_template", "text"),
    [
        (CHAT_TEMPLATE, "<s><user>Paris</s>A:"),
        (None, "<user>Paris</s>"),
        ("{{ messages[0].content }}</s>A:", "Paris</s>A: Yes"),
    ],
)
def test_rendered_chat_requires_explicit_special_tokens_setting(chat_template, text):
    tokenizer = build_chat_tokenizer(chat_template)
    with pytest.raises(ProbingError, match=r"dataset\.special_tokens=keep"):
        tokenize_row("{text}", tokenizer, text=text)
    kept, split = (tokenize_row("{text}", tokenizer, special_tokens=mode, text=text) for mode in ("keep", "text"))
    assert kept.ids == tokenizer(text, add_special_tokens=False).input_ids
    assert split.ids == tokenizer(text, split_special_tokens=True).input_ids


def test_truncated_rendered_chat_keeps_special_tokens():
    tokenizer, text = build_chat_tokenizer(), f"<s><user>{'is ' * 50}</s>A:"
    ids = tokenize_row("{text}", tokenizer, max_tokens=20, special_tokens="keep", text=text).ids
    assert len(ids) == 20 and re.fullmatch(r"<s><user>is( is)+</s>A:", tokenizer.decode(ids))


@pytest.mark.parametrize("field", ["text", "claim"])
def test_text_position_selects_only_text_field(field):
    template = f"{{before}}\n{{{field}}}\n{{after}}"
    for position, expected in (("text_last", "."), ("text_mean", "It is.")):
        row = tokenize_row(template, position=position, before="Oslo", after="Peru", **{field: "It is."})
        assert tiny_models.build_tokenizer().decode(row.selected_ids) == expected


def test_text_position_includes_whitespace_only_tokens(download_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(download_model("FacebookAI/roberta-base"))
    row = tokenize_row("Q:\n{text}\nSay", tokenizer, "text_mean", text="a   b ")
    assert tokenizer.decode(row.selected_ids, clean_up_tokenization_spaces=False) == "a   b "


def test_special_token_string_in_field_is_tokenized_as_text():
    tokenizer, text = tiny_models.build_tokenizer(), "<s>Paris </s> is<user></s>"
    row = tokenize_row("{text}", text=text)
    assert row.ids == tokenizer(text, split_special_tokens=True).input_ids
    assert row.token_indices == [len(row.ids) - 1]
    ids = tokenize_row("<user>{text}</s>", text=text).ids
    assert [token_id for token_id in ids if token_id < 3] == [0, 2, 1], "the template's special tokens must be kept"
    assert tokenizer.decode(ids) == f"<s><user>{text}</s>"


def test_truncation_removes_only_end_of_longest_field():
    row = tokenize_row("Q:{a} and{b} True?", max_tokens=30, a=" Peru" + " is" * 50, b=" Oslo")
    decoded = tiny_models.build_tokenizer().decode(row.ids)
    assert len(row.ids) == 30 and row.is_truncated
    assert decoded.startswith("<s>Q: Peru is is") and decoded.endswith(" is and Oslo True?")


def test_template_longer_than_max_tokens_raises():
    with pytest.raises(ProbingError, match=r"5 tokens.*max_tokens"):
        tokenize_row("A very long question about {text}", max_tokens=5, text="Paris")


def test_answers_with_same_first_token_raise():
    with pytest.raises(ProbingError, match=r"dataset\.answers"):
        get_answer_token_ids(tiny_models.build_tokenizer(), ["zz1", "zz2"])


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_rendered_chat_of_pretrained_tokenizer_is_detected(download_model, add_generation_prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(download_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    messages = [{"role": "user", "content": "Is Oslo cold?"}]
    chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)
    with pytest.raises(ProbingError, match=r"dataset\.special_tokens=keep"):
        tokenize_row("{text}", tokenizer, text=chat)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)["input_ids"]
    assert tokenize_row("{text}", tokenizer, special_tokens="keep", text=chat).ids == expected


@pytest.mark.parametrize("unknown_token", ["<unk>", "</s>"])
def test_unknown_token_is_special_only_if_it_is_the_eos_token(unknown_token):
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.add_special_tokens({"unk_token": unknown_token})
    special_ids = get_special_token_ids(tokenizer)
    assert {tokenizer.bos_token_id, tokenizer.eos_token_id} <= special_ids
    assert (tokenizer.unk_token_id in special_ids) == (unknown_token == "</s>")
