"""Each kind of position, compared with an unbatched forward pass and independently computed token indices."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import probing
from probing import ProbingError
from probing.api import inputs
from probing.tokenization.positions import Position
from probing.tokenization.spec import ExtractionSpec
from probing.tokenization.tokens import tokenize_prompts
from tests.helpers import tiny_models
from tests.helpers.word_tokenizers import REFERENCE_POOLING, WORDS, tokenizer  # noqa: F401

# The last span begins and ends inside a token.
EXAMPLES = pd.DataFrame(
    {
        "who": ["Zoë", "Ann 🙂", "王小明", "Jose\u0301"],
        "text": ["a café in Zürich, they say", "so 👩‍👩‍👧 came home", "lives in 北京 now", "is the understanding one"],
        "part": ["Zürich", "👩‍👩‍👧 came", "北京", "derstand"],
    }
)
TEMPLATE = "Note: {who} {text}. Done"


def compute_pooled_reference(model, tokenizer, prompt, substring, pooling, **options):
    """Return the reference activations [layers, features], pooled over the tokens that overlap `substring`."""
    encoded, start = tokenizer(prompt, return_offsets_mapping=True, **options), prompt.index(substring)
    token_indices = [
        index
        for index, (token_start, token_end) in enumerate(encoded.offset_mapping)
        if token_start < start + len(substring) and token_end > start and token_start < token_end
    ]
    if pooling == "first" and encoded.tokens()[token_indices[0]] == "▁":  # a bare word-boundary token is skipped
        token_indices = token_indices[1:]
    return tiny_models.compute_reference_activations(
        model, [encoded.input_ids], pool=lambda hidden: hidden[REFERENCE_POOLING[pooling](token_indices)].mean(0)
    )[:, 0]


@pytest.mark.parametrize(("family", "chat"), [("llama", False), ("bert", False), ("llama", True)])
def test_part_positions_match_reference(tokenizer, family, chat):
    model = tiny_models.build_model(family, vocab_size=len(tokenizer))
    template = f"  {TEMPLATE}" if chat else TEMPLATE  # The chat template trims the leading spaces.
    for part, column in (("who", "who"), ("text", "text"), ("span", "part")):
        for pooling in REFERENCE_POOLING:
            options = {"template": template, "span": "part", "position": f"{part}_{pooling}", "chat_template": chat}
            activations = probing.extract(model, EXAMPLES, tokenizer=tokenizer, **options)
            for index, row in EXAMPLES.iterrows():
                prompt = f"[user] {TEMPLATE.format(**row)}\n[assistant]" if chat else TEMPLATE.format(**row)
                expected = compute_pooled_reference(
                    model, tokenizer, prompt, row[column], pooling, add_special_tokens=not chat
                )
                assert tiny_models.compute_relative_error(activations[:, index], expected) < 1e-4, (
                    part,
                    pooling,
                    index,
                )


@pytest.mark.parametrize("index", [-2, -1, 2, "3"])
def test_index_position_matches_reference(llama, index):
    texts = tiny_models.TEXTS[:4]
    expected = tiny_models.compute_reference_activations(
        tiny_models.build_model(),
        tiny_models.build_tokenizer()(texts).input_ids,
        pool=lambda hidden: hidden[int(index)],
    )
    assert tiny_models.compute_relative_error(probing.extract(llama, texts, position=index), expected) < 1e-4


@given(WORDS, st.sampled_from(["{text}", "Q: {text}", "Q:{text}?", "Q:\n{text}\nA:"]), st.booleans(), st.data())
def test_span_selects_tokens_that_overlap_its_characters(tokenizer, words, template, chat, data):
    text = " ".join(words)
    start = data.draw(st.sampled_from([index for index, character in enumerate(text) if character != " "]))
    end = len(text[: data.draw(st.integers(start + 1, len(text)))].rstrip())
    spec = ExtractionSpec(
        template, "text", True, "auto", chat, "2020-01-01", "block_output", "span_mean", None, ["span"]
    )
    examples = inputs.parse_texts([f"  {text} "], ["text"], "text", [(start + 2, end + 2)]).strip_whitespace()
    prompts = dict.fromkeys(examples.render_prompts(template, "text"))
    (item,) = Position.from_spec(spec).build_items(examples, tokenize_prompts(tokenizer, prompts, spec, 512, True))

    rendered_template = f"[user] {template}\n[assistant]" if chat else template
    encoded, text_start = (
        tokenizer(rendered_template.format(text=text), add_special_tokens=not chat),
        rendered_template.index("{"),
    )
    assert list(item.ids) == encoded.input_ids
    assert {encoded.char_to_token(text_start + offset) for offset in range(start, end)} - {None} <= set(
        item.token_indices
    )
    for token in item.token_indices:
        token_start, token_end = encoded.token_to_chars(token)
        assert token_start <= text_start + end and token_end > text_start + start


def test_span_formats_give_equal_activations(llama):
    texts, table = ["Niger borders Nigeria", "in Lima now"], {"words": ["Niger", " Lima"], "a": [0, 2], "b": [5.0, 7.0]}
    frame = pd.DataFrame({"text": texts, **table})
    expected = probing.extract(llama, ["Niger", "in Lima"])
    for text_input, span in (
        (texts, table["words"]),
        (texts, [(0, 5), (3, 7)]),
        (texts, ["[0, 5]", "(3, 7)"]),
        (texts, ["NIGER", "lima"]),
        (texts, [("0", "5.0E+00"), ("3", "7")]),
        (texts, frame[["a", "b"]]),
        (frame, "words"),
        (frame, ["a", "b"]),
        (frame, table["words"]),
    ):
        assert tiny_models.compute_relative_error(probing.extract(llama, text_input, span=span), expected) < 1e-4


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"span": ["a", "Rome"]}, "row 1: .*span 'Rome'"),
        ({"span": ["a", "is"]}, "row 1: .*span 'is'.*twice"),
        ({"span": ["a", None]}, "row 1: .*span.*empty"),
        ({"span": [(0, 1), (3, 99)]}, "row 1: .*span.*3.*99"),
        ({"span": [(0, 1), (0.5, 2)]}, r"row 1: .*span.*0\.5"),
        ({"span": ["a", "Peru"], "max_tokens": 6}, "row 1: .*position=span_last.*max_tokens"),
        (
            {"span": ["a", "Lima is in Peru"], "max_tokens": 6, "position": "span_mean"},
            "row 1: .*span_mean.*max_tokens",
        ),
        ({"span": ["a", "Lima"], "template": "{text} {text}"}, "position=span_last.*{text}.*template"),
        ({"position": 5}, r"row 0: .* \d tokens.*position=5"),
        ({"position": "span_last"}, "dataset.span"),
        ({"position": "city_last"}, "dataset.span=city position=span_last"),
        ({"position": "middle"}, "position=middle.*first, last, mean"),
        ({"position": 1, "template": "The city of {text}"}, "position=1 "),
    ],
)
def test_invalid_position_or_span_raises(llama, options, pattern):
    with pytest.raises(ProbingError, match=pattern):
        probing.extract(llama, ["a", "Lima is in Peru and is large"], **options)


def test_span_run_predicts_consistently_from_cli_and_api(train, run_command):
    table = tiny_models.GEOGRAPHY[:80].assign(text=lambda rows: "\r\n" + rows.text, start=14)
    table = table.assign(end=14 + table.city.str.len(), label=table.city.str.len() > 7)
    table.to_json("rows.jsonl", orient="records", lines=True)
    overrides = "dataset=file", "dataset.path=rows.jsonl", "dataset.group=city"
    results = train(*overrides, "dataset.span=[start,end]")
    assert results["config"]["position"] == "span_last"
    field_results = train(
        *overrides, "dataset.template=The city of {city} is in {country}.", "position=city_last", directory="other"
    )
    assert field_results["dataset"]["test_rows"] == results["dataset"]["test_rows"]

    result = probing.load("run")
    run_command("apply", "run", "rows.jsonl", "-o", "scores.csv")
    activations = probing.extract(result.card["model"], "\r\nThe city of " + table.city)
    predictions = result.predictions
    for scores in (pd.read_csv("scores.csv"), result.predict(table), result.predict(table.text, span=table.city)):
        assert scores.probability.tolist() == pytest.approx(result.predict(activations).probability.tolist(), abs=1e-4)
        assert scores.probability[predictions.row].tolist() == pytest.approx(predictions.probability.tolist(), abs=1e-4)
    with pytest.raises(ProbingError, match="span="):
        result.predict(table.text)


def test_rows_with_identical_activations_stay_in_same_split(llama):
    cities = tiny_models.GEOGRAPHY.city.unique()[:50]
    rows = pd.DataFrame({"city": cities.repeat(6), "number": [*"abcdef"] * 50})
    options = {"labels": [index // 6 % 2 for index in range(300)], "template": "{city} fact {number}", "C": 1}
    test_rows = probing.probe(llama, rows, position="city_last", **options).predictions.row
    assert not set(rows.city[test_rows]) & set(rows.city.drop(test_rows))
    constant_token_result = probing.probe(
        llama, tiny_models.GEOGRAPHY.text[:60], tiny_models.GEOGRAPHY.label[:60], position=1, C=1
    )
    assert "shared_vectors" in [finding["kind"] for finding in constant_token_result.summary["findings"]]


def test_position_before_text_raises_even_if_activation_is_cached(llama):
    probing.extract(llama, ["The city of Oslo"], position=1)
    with pytest.raises(ProbingError, match="position=1 "):
        probing.extract(llama, ["Oslo"], position=1, template="The city of {text}")
