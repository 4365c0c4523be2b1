"""predictions.csv contains each text with the noise that the model received."""

import pytest

import probing
from tests.helpers import tiny_models

ROWS = tiny_models.GEOGRAPHY[:60]
OPTIONS = {"noise": {"fraction": 0.5, "strings": ["zzz"]}, "C": 1, "resamples": 100}


def test_noisy_texts_reproduce_stored_probabilities(llama):
    result = probing.probe(llama, ROWS.text, ROWS.label, **OPTIONS)
    texts = result.predictions.text
    assert 0 < texts.str.startswith("zzz ").mean() < 1
    assert result.predict(texts).probability.tolist() == pytest.approx(
        result.predictions.probability.tolist(), abs=1e-4
    )


def test_transcript_has_noise_inside_first_message():
    tokenizer = tiny_models.build_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}<user>{{ message.content }}</s>{% endfor %}"
    conversations = [[{"role": "user", "content": text}] for text in ROWS.text]
    result = probing.probe(tiny_models.build_model(), conversations, ROWS.label, tokenizer=tokenizer, **OPTIONS)
    texts = result.predictions.text
    assert texts.str.startswith("user: ").all() and 0 < texts.str.startswith("user: zzz ").mean() < 1
