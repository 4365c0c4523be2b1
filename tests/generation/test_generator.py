"""Tests of generation, with one-at-a-time `generate` and plain forward passes as the references."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

from probing.api.inputs import parse_texts
from probing.config.presets import build_config_from_options
from probing.extraction.extractor import ActivationExtractor
from probing.generation import module
from probing.generation.equivalence import detect_decoding_capabilities
from probing.generation.generator import generate_responses
from probing.generation.sampling import draw_uniforms, sample_tokens
from probing.generation.sequences import DecodingRules, GenerationRequest, SequenceBatch
from probing.models.loading.loader import ModelLoader
from probing.models.wrapper import ModelWrapper
from probing.runtime.errors import ProbingError
from probing.tokenization.spec import ExtractionSpec, GenerationSpec
from tests.helpers import tiny_models
from tests.helpers.tiny_models import build_model, build_tokenizer, compute_relative_error

PROMPTS = [f"The city of {city} is in" for city in ("Paris", "Oslo", "Rio de Janeiro", "Kuala Lumpur", "Lima", "Rome")]
STOP = ["y", "an"]  # Both end some of the random models' responses early.
EXHAUSTIVE_FAMILIES = sorted(tiny_models.FAMILIES.keys() - {"llama", "lfm2", "bert", "longformer", "t5"})


def generate(model, prompts=PROMPTS, tokenizer=None, **options):
    """Return the extractor and the examples with their responses."""
    is_loaded = isinstance(model, torch.nn.Module)
    options = {"generation": "greedy", "max_new_tokens": 6, "stop": STOP, **options}
    config = build_config_from_options("model" if is_loaded else model, options)
    examples = parse_texts(prompts, ["text"], "text")
    loader = ModelLoader(config, model if is_loaded else None, tokenizer or build_tokenizer())
    extractor = ActivationExtractor.from_config(loader, ExtractionSpec.from_config(config, examples, False), config)
    return extractor, generate_responses(extractor, examples)


def get_ids(examples):
    return [response.ids for response in examples.responses]


def assert_matches_generate(model, prompts, responses, max_new_tokens=6):
    tokenizer = build_tokenizer()
    for prompt, response in zip(prompts, responses, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
        output = model.generate(
            **inputs, max_new_tokens=max_new_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        ids = output.sequences[0, inputs.input_ids.shape[1] :].tolist()
        expected_text = tokenizer.decode(ids).removesuffix("</s>")
        for string in STOP:
            expected_text = expected_text.partition(string)[0]
        assert (response.text, response.ids) == (expected_text, ids[: len(response.ids)])
        expected = [logits[0].log_softmax(0)[token].item() for logits, token in zip(output.logits, response.ids)]
        np.testing.assert_allclose(response.log_probabilities, expected, atol=1e-4)


@pytest.fixture
def batch_sizes(monkeypatch):
    """Return a list that records the number of rows of each decoded batch."""
    sizes, decode_batch = [], module.GenerationModule._decode_batch

    def record_size(self, batch):
        sizes.append(len(batch.indices))
        return decode_batch(self, batch)

    monkeypatch.setattr(module.GenerationModule, "_decode_batch", record_size)
    return sizes


@pytest.mark.parametrize(
    "family", ["llama", "lfm2", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in EXHAUSTIVE_FAMILIES)]
)
def test_greedy_responses_equal_unbatched_generate(family, device):
    model = build_model(family).to(device)
    assert_matches_generate(model, PROMPTS, generate(model)[1].responses)


@pytest.mark.parametrize(
    ("family", "max_length", "expected"),
    [
        ("llama", 30, (True, True, True)),
        ("lfm2", 30, (True, False, True)),  # A convolution would read the padding.
        ("mistral", 16, (True, True, True)),
        ("mistral", 17, (True, True, False)),  # Beyond the sliding window.
        ("phi3", 17, (False, False, False)),  # Beyond the threshold of RoPE scaling.
    ],
)
def test_equivalence_check_selects_expected_optimizations(family, max_length, expected):
    wrapper = ModelWrapper(build_model(family))
    with wrapper.use_eval_mode():
        actual = detect_decoding_capabilities(wrapper, (5, 6), max_length)
    assert (actual.supports_cached_batch, actual.supports_padding, bool(actual.cached_prefix)) == expected


def test_prefix_runs_once_and_finished_rows_leave_batch(monkeypatch):
    model, shapes, decode = build_model(), [], module.decode_with_cache

    def record_shapes(*arguments):
        with model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
            decode(*arguments)

    monkeypatch.setattr(module, "decode_with_cache", record_shapes)
    _, examples = generate(model, max_new_tokens=20)
    suffix_lengths = [
        len(build_tokenizer()(prompt).input_ids) - len(build_tokenizer()("The city of").input_ids) for prompt in PROMPTS
    ]
    row_counts = [row_count for row_count, _ in shapes]
    assert shapes[0] == (len(PROMPTS), max(suffix_lengths))
    assert row_counts == sorted(row_counts, reverse=True) and row_counts[-1] < len(PROMPTS)
    assert "stop" in {response.finish_reason for response in examples.responses}


@pytest.mark.parametrize("has_hook", [False, True], ids=["cached-batch", "generate"])
def test_checkpoint_generation_config_is_ignored(has_hook):
    model = build_model()
    if has_hook:
        model.model.layers[0].register_forward_hook(lambda _, inputs, output: output + 0.1)
    original_config, model.generation_config = (
        model.generation_config,
        type(model.generation_config)(
            repetition_penalty=0.1,
            do_sample=True,
            top_k=3,
            num_beams=2,
            suppress_tokens=list(range(200)),
            eos_token_id=1,
        ),
    )
    _, examples = generate(model, PROMPTS[:3])
    assert model.generation_config.repetition_penalty == 0.1
    model.generation_config = original_config
    assert_matches_generate(model, PROMPTS[:3], examples.responses)


def test_activations_come_from_generated_ids():
    model, tokenizer = build_model(), build_tokenizer()
    extractor, examples = generate(model, stop=[])
    sequences = [tokenizer(prompt).input_ids + response.ids for prompt, response in zip(PROMPTS, examples.responses)]
    retokenized = [tokenizer(prompt + response.text).input_ids for prompt, response in zip(PROMPTS, examples.responses)]
    assert retokenized != sequences and {len(ids) for ids in get_ids(examples)} == {6}
    pools = {
        "prompt_last": lambda states: states[-7],
        "prompt_mean": lambda states: states[1:-6].mean(0),
        "response_first": lambda states: states[-6],
        "response_mean": lambda states: states[-6:].mean(0),
        "response_last": lambda states: states[-1],
        "-2": lambda states: states[-2],
    }
    for activations, pool in zip(extractor.extract_at_positions(examples, list(pools)), pools.values()):
        expected = tiny_models.compute_reference_activations(model, sequences, pool=pool)
        assert compute_relative_error(activations.to_tensor(), expected) < 1e-4
    text_items = replace(extractor, spec=replace(extractor.spec, position="text_last")).build_items(
        examples, "text_last"
    )
    assert text_items == extractor.build_items(examples, "prompt_last")


@pytest.mark.parametrize(
    ("tokens", "stop", "expected"),
    [
        (["▁Peru", "\n", "Q"], ["\n"], (" Peru", 1, "stop")),
        (["▁Peru", ".\n", "Q"], ["\n"], (" Peru.", 2, "stop")),
        (["▁Peru", "\n", "Q", ":"], ["\nQ:"], (" Peru", 1, "stop")),
        (["▁Peru", "▁Peru"], [" Peru"], ("", 1, "stop")),
        (["▁Peru", "</s>"], [":"], (" Peru", 1, "eos")),  # The prompt ends with this stop string.
        (["</s>"], [], ("", 1, "eos")),
        (["Q", "Q", "Q", "Q"], ["\n"], ("QQQQ", 4, "length")),
    ],
)
def test_response_excludes_its_ending(tokens, stop, expected):
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {token: index for index, token in enumerate(["</s>", "▁Peru", "\n", ".\n", "Q", ":"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "</s>"))
    backend.decoder = decoders.Metaspace()
    rules = DecodingRules(GenerationSpec(4, stop), PreTrainedTokenizerFast(tokenizer_object=backend), [0])
    sequences = SequenceBatch([GenerationRequest((vocabulary[":"],), 0)], rules)
    for token in tokens:
        if sequences.active_rows:
            sequences.append_tokens(torch.eye(len(vocabulary))[[vocabulary[token]]])
    (response,) = sequences.get_responses()
    assert (response.text, len(response.ids), response.finish_reason) == expected


def test_uniforms_equal_splitmix64(device):
    """The reference values are the generator's first outputs for the seed 1234567."""
    expected = [value / 2**64 for value in (6457827717110365317, 3203168211198807973, 9817491932198370423)]
    seeds = torch.tensor([1234567], device=device)
    np.testing.assert_allclose(draw_uniforms(seeds, 0, 3)[0].cpu(), expected, rtol=1e-6)
    np.testing.assert_allclose(draw_uniforms(seeds, 2, 1)[0].cpu(), expected[2:], rtol=1e-6)


def test_samples_follow_tempered_softmax_independently_at_each_step():
    logits, row_count = torch.tensor([2.0, 0.0, 1.0, -1.0]), 20_000
    first, second = (sample_tokens(logits.expand(row_count, -1), 2.0, torch.arange(row_count), step) for step in (0, 1))
    probabilities = (logits.double() / 2).softmax(0)
    expected = row_count * torch.outer(probabilities, probabilities).flatten()
    assert scipy.stats.chisquare((4 * first + second).bincount(), expected).pvalue > 0.01


def test_samples_depend_only_on_seed_prompt_and_index():
    model, options = build_model(), {"generation": "sample", "sample_count": 3}
    ids = get_ids(generate(model, **options)[1])
    assert len(set(map(tuple, ids))) > 2 * len(PROMPTS)
    assert get_ids(generate(model, ["Unrelated", PROMPTS[2]], **options, token_budget=2)[1])[3:] == ids[6:9]
    assert get_ids(generate(model, **options, seed=1)[1]) != ids


def test_interrupted_generation_resumes_from_cache(llama, batch_sizes, monkeypatch, loaded_model_names):
    options, write = (
        {"generation": "sample", "sample_count": 2, "token_budget": 12},
        module.ResponseCache.write_responses,
    )
    expected = list(generate(llama, **options, cache_dir="uninterrupted")[1].responses)
    all_sizes = batch_sizes.copy()

    def write_and_interrupt(cache, responses):
        write(cache, responses)
        raise KeyboardInterrupt

    batch_sizes.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module.ResponseCache, "write_responses", write_and_interrupt)
        generate(llama, **options)
    for _ in range(2):
        assert list(generate(llama, **options)[1].responses) == expected
    assert batch_sizes == all_sizes and len(all_sizes) > 1

    shard = next(Path("cache/responses").rglob("*.json"))
    shard.write_text(shard.read_text().replace('"text": "', '"text": "corrupt'))
    assert get_ids(generate(llama, **options)[1]) == [response.ids for response in expected]
    assert len(batch_sizes) > len(all_sizes)


def test_cache_key_covers_every_input(batch_sizes):
    model = tiny_models.save_model("model")
    (ids,) = get_ids(generate(model, PROMPTS[:1], stop=[])[1])
    generate(model, PROMPTS[:1], stop=[], seed=1, position="prompt_last")
    assert len(batch_sizes) == 1
    sample = {"generation": "sample"}
    for options in ({"max_new_tokens": 3}, {"stop": "x"}, sample, sample | {"seed": 1}, sample | {"temperature": 0.5}):
        generate(model, PROMPTS[:1], **{"stop": [], **options})
    assert len(batch_sizes) == 6
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [ids[2]]}))
    assert get_ids(generate(model, PROMPTS[:1], stop=[])[1]) == [ids[:2]]


def test_out_of_memory_halves_batch(monkeypatch):
    model, decode = build_model(), module.decode_with_cache

    def decode_small_batch(wrapper, sequences, prefix_cache):
        if len(sequences.requests) > 2:
            raise torch.OutOfMemoryError("out of memory")
        decode(wrapper, sequences, prefix_cache)

    monkeypatch.setattr(module, "decode_with_cache", decode_small_batch)
    assert_matches_generate(model, PROMPTS, generate(model)[1].responses)


@pytest.mark.exhaustive
def test_streamed_model_gives_same_responses(llama):
    assert get_ids(generate(llama, execution="streamed", cache_dir="streamed")[1]) == get_ids(generate(llama)[1])


def test_long_prompt_leaves_room_for_response():
    extractor, examples = generate(build_model("gpt2"), ["word " * 200, "Paris"], stop=[])
    assert len(extractor.tokenize_examples(examples)[0].ids) == 128
    with pytest.raises(ProbingError, match="max_new_tokens=128 must be less"):
        generate(build_model("gpt2"), max_new_tokens=128)


def test_non_finite_logits_raise():
    model = build_model()
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(ProbingError, match="NaN or infinity"):
        generate(model)
