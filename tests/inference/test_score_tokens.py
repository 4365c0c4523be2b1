"""`Result.score_tokens` and `probing-apply --tokens`."""

import numpy as np
import pandas as pd
import pytest

import probing
from tests.helpers import tiny_models
from tests.helpers.conversations import CHAT_TEMPLATE, make_conversation

ROWS = tiny_models.GEOGRAPHY[:60]
MARKUP_TEXT = '</style></p><script>alert(1)</script> "é🙂" </s> &amp;'


def test_score_tokens_matches_reference_forward_pass(llama):
    result = probing.probe(llama, ROWS.text, ROWS.label, template="Q: {text} So?", C=1)
    texts = ["  Zürich is in Peru. ", "Oslo", "Oslo"]
    table = result.score_tokens(texts, layer="all")
    linear = result._run.probes.probe
    for (row, layer), scores in table.groupby(["row", "layer"]):
        ids = tiny_models.build_tokenizer()(f"Q: {texts[row].strip()} So?").input_ids
        hidden = tiny_models.compute_reference_activations(
            tiny_models.build_model(), [ids], pool=lambda hidden: hidden
        )[layer, 0]
        expected = (hidden @ linear.weight[layer, 0] + linear.bias[layer]).sigmoid()
        np.testing.assert_allclose(scores.probability, expected, atol=1e-4)
        assert scores.probability.iloc[-1] == pytest.approx(result.predict(texts, layer).probability[row], abs=1e-4)
        offsets = dict.fromkeys(zip(scores.start, scores.end))  # The two bytes of ü share their offsets.
        assert "".join(texts[row][start:end] for start, end in offsets) == texts[row].strip()
        assert scores.token.iloc[0] == "<s>" and "".join(scores.token[scores.part == ""]).endswith(" So?")
    best_layer_scores = table[table.layer == result.best_layer].reset_index(drop=True)
    pd.testing.assert_frame_equal(result.score_tokens(texts), best_layer_scores, atol=1e-5)


def test_conversation_offsets_are_relative_to_each_message():
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    conversations = [make_conversation("So?", text) for text in ROWS.text]
    table = probing.probe(tiny_models.build_model(), conversations, ROWS.label, tokenizer=tokenizer, C=1).score_tokens(
        make_conversation("Hi", "\n Lima is")
    )
    for role, text in (("user", "Hi"), ("assistant", "\n Lima is")):
        scores = table[table.part == role]
        assert [text[start:end] for start, end in zip(scores.start, scores.end)] == scores.token.tolist()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.exhaustive
def test_token_csv_matches_score_tokens(llama, run_command, class_count):
    labels = [f"{index % class_count}{MARKUP_TEXT}" for index in range(len(ROWS))]
    result = probing.probe(llama, ROWS.text, labels, position="text_mean", C=1)
    result.save("run")
    pd.DataFrame({"text": [MARKUP_TEXT, "Oslo"]}).to_csv("new.csv")
    run_command("apply", "run", "new.csv", "--tokens", "--layer", 1, "-o", "tokens.csv")
    assert pd.read_csv("tokens.csv").probability.tolist() == pytest.approx(
        result.score_tokens([MARKUP_TEXT, "Oslo"], 1).probability.tolist(), abs=1e-5
    )
