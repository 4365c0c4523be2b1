"""Processors, chat templates in chat_template.json, and the answer tokens of SentencePiece tokenizers."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import probing
from probing import ProbingError
from probing.models.lm_head import get_answer_token_ids
from tests.helpers.adapters import build_peft_model
from tests.helpers.sentencepiece import build_llama2_tokenizer
from tests.helpers.tiny_models import GEOGRAPHY, TEXTS, build_model, build_tokenizer, save_model

TEMPLATE = "<user>{{ messages[0].content }}</s>"


def build_chat_tokenizer(template=TEMPLATE):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("tokenizer_template", [None, "{{ messages[0].content }}<user>"])
@pytest.mark.parametrize("adapter", [None, "adapter"])
def test_chat_template_json_is_used_if_tokenizer_has_no_template(tokenizer_template, adapter):
    Path(save_model("model", "llava"), "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    if adapter:
        build_peft_model(model=build_model("llava")).save_pretrained(adapter)
    build_chat_tokenizer(tokenizer_template).save_pretrained(adapter or "model")
    options = {"chat_template": True, "adapter": adapter}
    expected = probing.extract(
        "model", TEXTS, tokenizer=build_chat_tokenizer(tokenizer_template or TEMPLATE), **options
    )
    torch.testing.assert_close(probing.extract("model", TEXTS, **options), expected)


def test_processor_supplies_tokenizer_and_chat_template_without_being_modified():
    model, rows = build_model("llava"), GEOGRAPHY[:60]
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(), build_tokenizer(), chat_template=TEMPLATE
    )
    result = probing.probe(model, rows.text, rows.label, tokenizer=processor, chat_template=True)
    expected = result.predict(TEXTS, model=model, tokenizer=build_chat_tokenizer())
    assert result.predict(TEXTS, model=model, tokenizer=processor).equals(expected)
    assert processor.tokenizer.chat_template is None


def test_tokenizer_of_invalid_type_is_rejected():
    with pytest.raises(ProbingError, match=r"tokenizer must be .* got str"):
        probing.extract(build_model(), TEXTS, tokenizer="gpt2")


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["true", "false"], [{"true", "▁true", "True", "▁True"}, {"false", "▁false", "False", "▁False"}]),
        (["0", "1"], [{"0"}, {"1"}]),
    ],
)
def test_llama2_answers_include_forms_without_a_space(answers, expected, legacy):
    tokenizer = build_llama2_tokenizer(legacy=legacy)
    assert [set(tokenizer.convert_ids_to_tokens(ids)) for ids in get_answer_token_ids(tokenizer, answers)] == expected


def test_llama2_answers_with_the_same_first_digit_are_rejected():
    with pytest.raises(ProbingError, match="different tokens"):
        get_answer_token_ids(build_llama2_tokenizer(), ["10", "11"])
