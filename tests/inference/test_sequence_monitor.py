"""Token-pooled probes in `monitor` and `score_tokens`, with `predict` as the reference."""

from copy import deepcopy
from functools import cache
from inspect import signature

import numpy as np
import pytest
import torch
from transformers import DynamicCache

import probing
from probing import ProbingError
from probing.inference.sequence_pooling import PooledTokenSelector
from tests.helpers import tiny_models
from tests.helpers.conversations import CHAT_TEMPLATE, make_conversation

ROWS, MODEL, TOKENIZER = tiny_models.GEOGRAPHY[:60], tiny_models.build_model(), tiny_models.build_tokenizer()
TOKENIZER.chat_template = CHAT_TEMPLATE
TOKENIZER.add_tokens(["<think>", "</think>"])
MODEL.resize_token_embeddings(len(TOKENIZER), mean_resizing=False)
TEXTS = ["The city of Oslo is in Norway.", "Lima is in Peru, they say, and so it is."]


@cache
def fit_pooled_probe(position="all", pooling="logmeanexp", class_count=2):
    is_chat = position.startswith(("assistant", "user"))
    texts = [make_conversation(*[text] * 2) for text in ROWS.text] if is_chat else ROWS.text
    labels = np.arange(len(ROWS)) % (class_count or 7)
    options = {"task": "classification" if class_count else "regression", "search_folds": 2, "resamples": 100}
    return probing.probe(
        MODEL, texts, labels, tokenizer=TOKENIZER, position=position, pooling=pooling, layers=[1], C=1, **options
    )


def encode_text(text):
    return TOKENIZER(text, add_special_tokens=False).input_ids


def generate_continuations(prompts, continuations, model=MODEL, **options):
    """Make `generate` append each of `continuations` and an EOS token to its left-padded prompt."""
    inputs = TOKENIZER.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(model.device)

    def get_allowed_tokens(row, input_ids):
        return continuations[row][len(input_ids) - inputs.input_ids.shape[1] :][:1] or [TOKENIZER.eos_token_id]

    output = model.generate(**inputs, max_new_tokens=60, prefix_allowed_tokens_fn=get_allowed_tokens, **options)
    return output[:, inputs.input_ids.shape[1] :]


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    ("position", "pooling", "class_count"), [("all", "logmeanexp", 2), ("text_all", "attention", 3)]
)
def test_sequence_probabilities_equal_predict(position, pooling, class_count, use_cache):
    result, ids = fit_pooled_probe(position, pooling, class_count), TOKENIZER(TEXTS).input_ids
    with result.monitor(MODEL) as monitor:
        generate_continuations([ids[0][:-3], ids[1][:-7]], [ids[0][-3:], ids[1][-7:]], use_cache=use_cache)
    expected = result.predict(TEXTS).filter(regex="probability_" if class_count > 2 else "probability").squeeze(axis=1)
    assert monitor.probabilities[0, 0].isnan().all(), "the first row is left-padded"
    np.testing.assert_allclose(monitor.sequence_probabilities, expected, atol=1e-5)
    np.testing.assert_array_equal(monitor.sequence_predictions, result.predict(TEXTS).prediction)


@pytest.mark.exhaustive
def test_plain_forward_pass_pools_regression_values_and_unseen_cache_is_nan():
    result = fit_pooled_probe(class_count=0)
    cache_parameter = "cache" if "cache" in signature(MODEL.forward).parameters else "past_key_values"
    with torch.no_grad():
        kv_cache = DynamicCache()
        MODEL(**TOKENIZER(TEXTS[:1], return_tensors="pt"), **{cache_parameter: kv_cache})
        with result.monitor(MODEL) as monitor:
            MODEL(**TOKENIZER(TEXTS, padding=True, return_tensors="pt"))
            np.testing.assert_allclose(monitor.sequence_predictions, result.predict(TEXTS).prediction, atol=1e-4)
            MODEL(torch.tensor([[5]]), **{cache_parameter: kv_cache})
            assert monitor.sequence_predictions.isnan().all()
            with pytest.raises(ProbingError, match="two classes"):
                monitor.make_stopping_criteria(0.5)


@pytest.mark.parametrize("use_cache", [True, False])
def test_assistant_probe_pools_only_the_generated_answer(use_cache):
    result, answers = fit_pooled_probe("assistant_all"), [TEXTS[0], f"<think>Hm</think>{TEXTS[1]}"]
    histories = [make_conversation("Hi"), make_conversation("Where?", "In Chile.", "Sure?")]
    prompts = [TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in histories]
    with result.monitor(MODEL) as monitor:
        generate_continuations(prompts, list(map(encode_text, answers)), use_cache=use_cache)
    chats = [[*chat, {"role": "assistant", "content": answer}] for chat, answer in zip(histories, answers)]
    expected = result.predict(chats).probability
    np.testing.assert_allclose(monitor.sequence_probabilities, expected, atol=1e-5)

    input_ids = torch.tensor([prompts[0] + encode_text(answers[0])])
    with result.monitor(MODEL) as monitor, pytest.raises(ProbingError, match="token_mask"):
        MODEL(input_ids)
        _ = monitor.sequence_probabilities
    with result.monitor(MODEL, token_mask=torch.arange(input_ids.shape[1])[None] >= len(prompts[0])) as monitor:
        MODEL(input_ids)
    np.testing.assert_allclose(monitor.sequence_probabilities, expected[:1], atol=1e-5)


def test_stopping_criteria_end_only_the_sequence_that_crosses_the_threshold(device):
    result, texts = fit_pooled_probe(), tiny_models.GEOGRAPHY.text[60:72].tolist()
    ids, table = TOKENIZER(texts).input_ids, result.score_tokens(texts)
    # The running probability after each token but the attention sink, from log-mean-exp at a temperature of 2.
    odds = [(rows.probability / (1 - rows.probability)).to_numpy()[1:] for _, rows in table.groupby("row")]
    running = [1 / (1 + (np.arange(1, len(values) + 1) / np.sqrt(values).cumsum()) ** 2) for values in odds]
    threshold = float(np.median([values[3:].max() for values in running]))
    model = MODEL if device == "cpu" else deepcopy(MODEL).to(device)
    with result.monitor(model, tokenizer=TOKENIZER) as monitor:
        criteria = monitor.make_stopping_criteria(threshold=threshold)
        output = generate_continuations(
            [row[:5] for row in ids], [row[5:] for row in ids], model, stopping_criteria=criteria
        )
    is_stopped = monitor.sequence_probabilities > threshold
    assert is_stopped.sum() == len(texts) // 2
    for row, values in enumerate(running):
        last_index = 3 + np.argmax(values[3:] > threshold) if is_stopped[row] else len(values) - 1
        assert output[row][output[row] != TOKENIZER.eos_token_id].tolist() == ids[row][5 : last_index + 3]
        assert monitor.sequence_probabilities[row].item() == pytest.approx(values[last_index], abs=1e-4)
    with pytest.raises(ProbingError, match="`with` block"):
        generate_continuations([ids[0]], [[]], model, stopping_criteria=criteria)


def test_exported_threshold_is_the_default_of_the_monitor():
    texts = tiny_models.GEOGRAPHY.text[60:80].tolist()
    probe = probing.load_probe(fit_pooled_probe().export_probe("probe.safetensors", false_positive_rate=0.3))
    expected = probe.predict(texts, model=MODEL, tokenizer=TOKENIZER).prediction
    inputs = TOKENIZER(texts, padding=True, padding_side="left", return_tensors="pt")
    with probe.monitor(MODEL, tokenizer=TOKENIZER) as monitor:
        MODEL(**inputs)
        assert monitor.make_stopping_criteria()(inputs.input_ids, None).tolist() == expected.astype(bool).tolist()
        with pytest.raises(ProbingError, match="threshold=1"):
            monitor.make_stopping_criteria(1)
    assert monitor.sequence_predictions.tolist() == expected.tolist() and 0 < expected.mean() < 1


@pytest.mark.exhaustive
def test_single_token_probe_stops_on_its_latest_token():
    result = probing.probe(MODEL, ROWS.text, ROWS.label, tokenizer=TOKENIZER, layers=[1], C=1, resamples=100)
    probabilities = result.predict(TEXTS).probability
    with result.monitor(MODEL) as monitor:
        criteria = monitor.make_stopping_criteria(probabilities.mean())
        output = generate_continuations(TOKENIZER(TEXTS).input_ids, [[5, 6]] * 2, stopping_criteria=criteria)
    assert (output[:, 1] == TOKENIZER.eos_token_id).tolist() == (probabilities > probabilities.mean()).tolist()
    with pytest.raises(ProbingError, match="token-pooled"):
        _ = monitor.sequence_probabilities


def test_contributions_are_the_softmax_of_the_token_logits():
    result, chats = fit_pooled_probe("assistant_all"), [make_conversation("Hi", text) for text in TEXTS]
    table, expected = result.score_tokens(chats), result.predict(chats)
    assert not table.contribution[table.part != "assistant"].any()
    for row, tokens in table[table.part == "assistant"].groupby("row"):
        weights = np.sqrt(tokens.probability / (1 - tokens.probability))  # exp(logit / 2)
        np.testing.assert_allclose(tokens.contribution, weights / weights.sum(), atol=1e-5)
        np.testing.assert_allclose(tokens.sequence_probability, expected.probability[row], atol=1e-5)

    result = fit_pooled_probe("text_all", "attention", 3)
    rows = result.score_tokens(TEXTS).groupby("row")
    np.testing.assert_allclose(rows.contribution.sum(), 1, atol=1e-5)
    assert rows.sequence_prediction.first().tolist() == result.predict(TEXTS).prediction.tolist()


@pytest.mark.parametrize("special_ids", [[1], [1, 2, 3]], ids=["plain_markers", "special_markers"])
def test_reasoning_block_ends_with_its_message(special_ids):
    """The IDs are 1 for the end of a message, 2 for <think> and 3 for </think>. Each prompt has three tokens."""
    selector = PooledTokenSelector("assistant_all", "none", True, True, torch.tensor(special_ids), (2, 3), None)
    input_ids = torch.tensor([[9, 2, 1, 7, 7, 7], [9, 1, 2, 7, 3, 7]])
    mask = selector.select_tokens(input_ids, torch.ones(2, 6, dtype=torch.bool), prompt_length=3)
    assert mask.int().tolist() == [[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 0, 1]]


def test_score_tokens_predicts_sequences_at_the_exported_threshold():
    result, texts = fit_pooled_probe(), tiny_models.GEOGRAPHY.text[60:80].tolist()
    probe = probing.load_probe(result.export_probe("probe.safetensors", false_positive_rate=0.9))
    expected = probe.predict(texts, model=MODEL, tokenizer=TOKENIZER).prediction.tolist()
    table = probe.score_tokens(texts, model=MODEL, tokenizer=TOKENIZER)
    assert table.groupby("row").sequence_prediction.first().tolist() == expected
    assert expected != result.predict(texts).prediction.tolist(), "the threshold must change a prediction"


def test_word_level_pooled_probe_scores_tokens_without_a_sequence_score():
    sentences = [text.split() for text in ROWS.text]
    labels = [[int(word.istitle()) for word in words] for words in sentences]
    options = {"position": "word_all", "layers": [1], "C": 1, "search_folds": 2, "resamples": 100}
    table = probing.probe(MODEL, sentences, labels, tokenizer=TOKENIZER, **options).score_tokens(TEXTS)
    assert len(table) == sum(map(len, TOKENIZER(TEXTS).input_ids)) and table.probability.notna().all()
    assert "sequence_probability" not in table
