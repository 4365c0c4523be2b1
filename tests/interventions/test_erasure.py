"""The erasure curve, compared with one forward hook per row and layer, and on a model with a known circuit."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from scipy import stats
from sklearn.covariance import ledoit_wolf_shrinkage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy, kl_div, one_hot

import probing
from probing import ProbingError
from probing.interventions.erasure import module as erasure_module
from probing.interventions.erasure.result import compute_control_band
from probing.pipeline import stages
from probing.probes.leace import fit_eraser
from tests.helpers import tiny_models
from tests.helpers.conversations import CHAT_TEMPLATE, make_conversation
from tests.helpers.reference_leace import LeaceFitter

TEXTS = [text[12:] for text in tiny_models.GEOGRAPHY.text[:60:2]]
LABELS = np.arange(len(TEXTS)) % 2
IS_TEST = np.arange(len(TEXTS)) % 5 < 2
FAST_OPTIONS = {"erasure": True, "C": 1, "search_folds": 2, "resamples": 100}


def run_erasure(model, texts=TEXTS, labels=LABELS, **options):
    defaults = {"split": np.where(IS_TEST, "test", "train"), "tokenizer": tiny_models.build_tokenizer()}
    return probing.probe(model, texts, labels, **FAST_OPTIONS | defaults | options)


def get_blocks(model):
    return model.get_submodule(tiny_models.BLOCK_PATHS.get(model.config.model_type, "model.layers"))


@torch.no_grad()
def compute_reference_losses(model, ids, tokens, layer, erase):
    """Return the unedited and the edited loss [2, scored tokens], with `erase` applied to `tokens` at `layer`."""

    def edit_tokens(module, args, output):
        hidden_states = (output if torch.is_tensor(output) else output[0])[0]
        hidden_states[tokens] = erase(hidden_states[tokens].cpu()).to(hidden_states)

    input_ids = torch.tensor([ids], device=model.device)
    logits = [model(input_ids, use_cache=False).logits[0].double().cpu()]
    with get_blocks(model)[layer].register_forward_hook(edit_tokens):
        logits.append(model(input_ids, use_cache=False).logits[0].double().cpu())
    if model.config.model_type == "bert":
        losses = [cross_entropy(values[tokens], torch.tensor(ids)[tokens], reduction="none") for values in logits]
    elif tokens[0] < len(ids) - 1:
        targets = torch.tensor(ids[tokens[0] + 1 :])
        losses = [cross_entropy(values[tokens[0] : -1], targets, reduction="none") for values in logits]
    else:
        target = logits[0][-1].softmax(0)
        losses = [kl_div(values[-1].log_softmax(0), target, reduction="sum")[None] for values in logits]
    return torch.stack(losses)


def assert_curve_matches_hooks(result, model, rows, concept, splits, layers=range(3)):
    """Compare with plain hooks. `rows` has each row's token IDs and probed tokens, and `splits` has masks of test rows.

    Rows that have the same list of IDs as an object are the words of one sentence.
    """
    activations = torch.cat(
        [
            tiny_models.compute_reference_activations(model, [ids], pool=lambda states, at=tokens: states[at].mean(0))
            for ids, tokens in rows
        ],
        1,
    )
    layer_losses = [[] for _ in layers]
    for is_test in splits:
        eraser, prompts = fit_eraser(activations, concept, torch.tensor(np.flatnonzero(~is_test))), {}
        for index in np.flatnonzero(is_test):
            ids, tokens = rows[index]
            prompts.setdefault(id(ids), (ids, []))[1].extend(tokens)
        for layer, losses in zip(layers, layer_losses):

            def erase(states, eraser=eraser, layer=layer):
                return eraser.select_layers([layer])(states[None])[0]

            losses += [compute_reference_losses(model, *prompt, layer, erase) for prompt in prompts.values()]
    base_losses, edited_losses = torch.stack([torch.cat(losses, 1).mean(1) for losses in layer_losses], 1)
    erasure = result.summary["erasure"]
    assert (edited_losses - base_losses).abs().max() > 2e-3
    assert erasure["base_loss"] == pytest.approx(base_losses[0].item(), abs=1e-4)
    np.testing.assert_allclose(erasure["loss_increase"], edited_losses - base_losses, atol=5e-5, rtol=1e-3)


def tokenize_rows(select_tokens, texts=TEXTS):
    return [(ids, select_tokens(len(ids))) for ids in tiny_models.build_tokenizer()(texts).input_ids]


@pytest.fixture
def used_methods(monkeypatch):
    """Return a set that receives the name of each function that runs real prompts, and not an equivalence check."""
    names = set()

    def record_calls(name):
        original_function = getattr(erasure_module, f"run_with_{name}")

        def run_passes(wrapper, passes):
            if passes[0].prompt.ids[0] == 0:  # The BOS token.
                names.add(name)
            return original_function(wrapper, passes)

        monkeypatch.setattr(erasure_module, f"run_with_{name}", run_passes)

    for name in ("prefix_tree", "growing_batch", "plain_hooks"):
        record_calls(name)
    return names


def mark_exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("family", "overrides", "position", "expected_methods"),
    [
        ("llama", {}, -1, {"prefix_tree"}),
        ("gemma2", {"sliding_window": 11, "final_logit_softcapping": 2.0}, -3, {"prefix_tree", "growing_batch"}),
        ("bloom", {}, -1, {"plain_hooks"}),
        mark_exhaustive("gpt2", {}, -3, {"prefix_tree"}),
        mark_exhaustive("granite", {"logits_scaling": 0.5}, -1, {"prefix_tree"}),
        mark_exhaustive("mistral", {"sliding_window": 11}, -1, {"prefix_tree", "growing_batch"}),
        mark_exhaustive("mamba", {}, -3, {"growing_batch"}),
        mark_exhaustive("lfm2", {}, -3, {"growing_batch"}),
    ],
)
def test_curve_matches_hooks_on_each_execution_path(
    device, used_methods, family, overrides, position, expected_methods
):
    model = tiny_models.build_model(family, **overrides).to(device)
    result = run_erasure(model, position=position, token_budget=48)
    assert used_methods == expected_methods
    assert result.summary["erasure"]["loss"] == ("kl_divergence" if position == -1 else "cross_entropy")
    rows = tokenize_rows(lambda length: [length + position])
    assert_curve_matches_hooks(result, model, rows, one_hot(torch.tensor(LABELS)), [IS_TEST])


@pytest.mark.parametrize(("family", "expected_method"), [("bert", "growing_batch"), ("llama", "prefix_tree")])
def test_word_labels_edit_all_words_of_a_sentence_at_once(device, used_methods, family, expected_method):
    model, tokenizer = tiny_models.build_model(family).to(device), tiny_models.build_tokenizer()
    sentences = [text.split() for text in TEXTS]
    tags = [[len(word) % 3 for word in sentence] for sentence in sentences]
    result, rows = run_erasure(model, sentences, tags), []
    for text in TEXTS:
        encoded = tokenizer(text)
        ids, ends = encoded.input_ids, [index - 1 for index, character in enumerate(f"{text} ") if character == " "]
        rows += [(ids, [encoded.char_to_token(end)]) for end in ends]
    assert used_methods == {expected_method}
    is_test = IS_TEST.repeat(list(map(len, sentences)))
    assert result.summary["erasure"]["rows"] == is_test.sum()
    assert_curve_matches_hooks(result, model, rows, one_hot(torch.tensor(np.concatenate(tags))), [is_test])


def test_numeric_targets_are_erased_on_the_probes_scale_at_every_pooled_token():
    model, targets = tiny_models.build_model(), 1.3 ** np.arange(len(TEXTS))
    result = run_erasure(model, labels=targets, task="regression", scale="log", position="mean", layers=[0, 2])
    rows = tokenize_rows(lambda length: list(range(1, length)))
    assert_curve_matches_hooks(result, model, rows, torch.tensor(np.log(targets))[:, None], [IS_TEST], [0, 2])


@pytest.mark.exhaustive
def test_spans_at_the_end_of_a_text_use_the_kl_divergence():
    model, tokenizer = tiny_models.build_model(), tiny_models.build_tokenizer()
    spans = [" is" if index % 3 else text[-3:] for index, text in enumerate(TEXTS)]
    result = run_erasure(model, span=[span.strip() for span in spans], join_copies=False)
    ends = [text.rindex(span) + len(span) - 1 for text, span in zip(TEXTS, spans)]
    rows = [(tokenizer(text).input_ids, [tokenizer(text).char_to_token(end)]) for text, end in zip(TEXTS, ends)]
    assert result.summary["erasure"]["loss"] == "mixed"
    assert_curve_matches_hooks(result, model, rows, one_hot(torch.tensor(LABELS)), [IS_TEST])


def test_conversations_are_edited_inside_the_chat_template():
    model, tokenizer = tiny_models.build_model(), tiny_models.build_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    conversations = [make_conversation("Say it.", text) for text in TEXTS]
    result = run_erasure(model, conversations, tokenizer=tokenizer, position="assistant_last", layers=[1])
    prompts = [tokenizer.apply_chat_template(messages)["input_ids"] for messages in conversations]
    rows = [(ids, [len(ids) - 2]) for ids in prompts]
    assert_curve_matches_hooks(result, model, rows, one_hot(torch.tensor(LABELS)), [IS_TEST], [1])


def test_each_fold_is_edited_with_its_own_eraser(monkeypatch):

    prepared, prepare_data = [], stages.prepare_data
    monkeypatch.setattr(
        stages, "prepare_data", lambda *args, **kwargs: prepared.append(prepare_data(*args, **kwargs)) or prepared[0]
    )
    model, labels = tiny_models.build_model(), np.arange(len(TEXTS)) % 3
    result = run_erasure(model, labels=labels, split="kfold", folds=2, layers=[1])
    source_indices = prepared[0].rows.source_indices
    splits = [np.isin(np.arange(len(TEXTS)), source_indices[split.test]) for split in prepared[0].splits[:-1]]
    rows = tokenize_rows(lambda length: [length - 1])
    assert_curve_matches_hooks(result, model, rows, one_hot(torch.tensor(labels)), splits, [1])


@pytest.mark.exhaustive
def test_test_labels_do_not_affect_the_curve_and_user_hooks_disable_batching(used_methods):
    model = tiny_models.build_model()
    expected = run_erasure(model, erasure_rows=10).summary["erasure"]
    used_methods.clear()
    model.model.layers[0].register_forward_hook(lambda module, args, output: None)
    actual = run_erasure(model, labels=LABELS ^ IS_TEST, erasure_rows=10).summary["erasure"]
    assert used_methods == {"plain_hooks"} and actual["rows"] == 10
    for key in ("loss_increase", "control_band"):
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-4)


def build_circuit_model(word_count=400):
    """Return a model with its tokenizer, and two features [words, 2] of its words' embeddings.

    The second block copies feature 0 to the only coordinate that the LM head reads. No block reads feature 1.
    """
    model = tiny_models.build_model(tie_word_embeddings=False).requires_grad_(False)
    features = torch.randint(2, (word_count, 2), generator=torch.Generator().manual_seed(0))
    embedding = model.model.embed_tokens.weight
    embedding[:, :2], embedding[:, 2], embedding[:, 3] = 2 * features - 1, 0, 30  # The constant fixes the RMS.
    for block in model.model.layers:
        block.self_attn.o_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight[0], mlp.up_proj.weight[0] = torch.eye(32)[[3, 0]]
    mlp.down_proj.weight[2, 0] = 1
    model.lm_head.weight.zero_()[:, 2] = torch.linspace(-10, 10, word_count)
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(word_count)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend), features.numpy()


@pytest.fixture(scope="module")
def circuit():
    """Return the circuit model, its tokenizer, its features, and a run for each feature."""
    model, tokenizer, features = build_circuit_model()
    texts, split = [f"w1 w{index}" for index in range(len(features))], ["train"] * 300 + ["test"] * 100
    options = FAST_OPTIONS | {"tokenizer": tokenizer, "split": split}
    return model, tokenizer, features, [probing.probe(model, texts, labels, **options) for labels in features.T]


def test_erasure_finds_only_the_direction_that_later_layers_read(circuit):
    read, ignored = circuit[-1]
    assert read.layers.accuracy.min() == ignored.layers.accuracy.min() == 1
    assert (read.layers.loss_increase_low > 5 * read.layers.control_band_high).all()
    assert (read.layers.loss_increase > 0.3).all()
    assert (ignored.layers.loss_increase < ignored.layers.control_band_high).all()
    assert (ignored.layers.loss_increase < 0.02).all()
    has_finding = ["erasure_within_control" in str(result.summary["findings"]) for result in (read, ignored)]
    assert has_finding == [False, True]


def test_erase_concept_of_a_saved_run_equalizes_the_class_means_and_skips_the_first_token(circuit):
    model, tokenizer, features, (result, _) = circuit
    loaded = probing.load(result.save("run"))
    assert loaded.summary == result.summary and loaded.summary["seconds"]["erasure"] > 0
    stored_keys = ["loss", "base_loss", "loss_increase", "loss_increase_interval", "control_band", "rows"]
    assert list(loaded.summary["erasure"]) == stored_keys
    shapes = {key: value.shape for key, value in load_file("run/probes.safetensors").items() if "eraser" in key}
    assert shapes == {"eraser_basis": (3, 1, 32), "eraser_dual_basis": (3, 1, 32), "eraser_mean": (3, 32)}
    input_ids = torch.stack([torch.ones(300, dtype=torch.long), torch.arange(300)], 1)
    original = model(input_ids, output_hidden_states=True).hidden_states[2]
    context = loaded.erase_concept(model, layer=1, tokenizer=tokenizer)
    with context:
        erased = model(input_ids, output_hidden_states=True).hidden_states[2]
        cache = model(input_ids[:, :1], use_cache=True).past_key_values
        cached_step = model(input_ids[:, 1:], cache=cache, output_hidden_states=True).hidden_states[2]
    is_positive = torch.tensor(features[:300, 0] == 1)
    gaps = [
        (states[is_positive, 1].mean(0) - states[~is_positive, 1].mean(0)).abs().max() for states in (original, erased)
    ]
    assert gaps[0] > 1 and gaps[1] < 1e-4
    assert torch.equal(erased[:, 0], original[:, 0])
    torch.testing.assert_close(cached_step[:, 0], erased[:, 1])
    assert torch.equal(model(input_ids, output_hidden_states=True).hidden_states[2], original)
    with context, torch.autocast("cpu", torch.bfloat16):
        assert model.generate(input_ids[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 4)


def test_curve_appears_in_the_summary_report_tensorboard_and_sweep(circuit):
    read, ignored = circuit[-1]
    increases, directory = read.layers.loss_increase, read.save("run")
    assert re.search(rf"Loss increase +{increases.max():.3f} .*layer {increases.argmax()}", repr(read))
    assert 'id="erasure-figure"' in (directory / "report.html").read_text()
    figure_data = pd.read_csv(directory / "figures/erasure.csv")
    np.testing.assert_allclose(figure_data.high[3:], read.layers.control_band_high, atol=1e-4)
    events = EventAccumulator(str(directory / "tensorboard")).Reload().Scalars("erasure/loss_increase_kl_divergence")
    assert [event.value for event in events] == pytest.approx(list(increases))
    comparison = probing.compare({"read": read, "ignored": ignored})
    assert sorted(comparison.table.loss_increase) == [ignored.layers.loss_increase.max(), increases.max()]
    sweep_page = (comparison.save("sweep") / "report.html").read_text()
    assert "Layer of largest increase" in sweep_page and 'id="erasure-figure"' in sweep_page
    sweep_curves = pd.read_csv("sweep/figures/erasure.csv").groupby("series")
    for name, result in (("read", read), ("ignored", ignored)):
        expected = result.layers[["loss_increase", "loss_increase_low", "loss_increase_high"]]
        np.testing.assert_allclose(sweep_curves.get_group(name)[["score", "low", "high"]], expected, atol=1e-4)


def test_stored_eraser_equals_the_concept_erasure_package_with_the_same_shrinkage(circuit):
    model, _, features, (result, _) = circuit

    rows = model.model.embed_tokens.weight[:300].double()
    std = rows.std(0, correction=0)
    fitter = LeaceFitter.fit(rows, torch.tensor(features[:300, 0]), shrinkage=False, constrain_cov_trace=False)
    shrinkage = ledoit_wolf_shrinkage(((rows - rows.mean(0)) / std.where(std > 0, 1)).numpy())
    fitter.sigma_xx_ = torch.lerp(fitter.sigma_xx_, fitter.sigma_xx_.diag().diag(), shrinkage)
    expected = fitter.eraser
    test_rows = model.model.embed_tokens.weight[300:]
    actual = result._run.eraser.select_layers([0])(test_rows[None])[0]
    torch.testing.assert_close(actual, expected(test_rows.double()).float(), atol=1e-4, rtol=0)


def test_control_band_is_a_prediction_interval_over_shuffles():
    means = torch.tensor([0.1, 0.4, 0.2, 0.7], dtype=torch.float64)
    band = compute_control_band(2 * means.repeat(3)[:, None], torch.full((12,), 2.0).double(), torch.arange(12) % 4)
    expected = stats.t.interval(0.95, 3, means.mean().item(), means.std().item() * 1.25**0.5)
    np.testing.assert_allclose(band[0], expected)


@pytest.mark.exhaustive
def test_masked_lm_is_loaded_with_its_head_and_special_tokens_are_reported(train):
    results = train(
        f"model.name={tiny_models.save_model('bert', 'bert')}",
        "erasure=true",
        "position=text_mean",
        "dataset.limit=40",
        "probe.C=1",
        "resamples=100",
        "layers=[1]",
    )
    assert results["erasure"]["loss"] == "cross_entropy" and "special_tokens" not in str(results["findings"])
    result = run_erasure(tiny_models.build_model("bert"), position="first", layers=[1])
    assert "erasure_special_tokens" in str(result.summary["findings"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("execution", ["resident", "streamed"])
def test_model_by_name_equals_loaded_model(family, execution):
    options = {"position": -2, "layers": [0, 2]}
    expected = run_erasure(tiny_models.build_model(family), **options).summary["erasure"]
    actual = run_erasure(tiny_models.save_model("model", family), execution=execution, **options).summary["erasure"]
    np.testing.assert_allclose(actual["loss_increase"], expected["loss_increase"], atol=1e-5)


@pytest.mark.exhaustive
def test_each_of_several_targets_has_the_curve_of_its_own_run():
    model, labels = tiny_models.build_model(), pd.DataFrame({"binary": LABELS, "ternary": np.arange(len(TEXTS)) % 3})
    options = {"split": np.where(IS_TEST, "test", "train"), "tokenizer": tiny_models.build_tokenizer(), "layers": [1]}
    table = probing.probe_targets(model, TEXTS, labels, **FAST_OPTIONS | options).table
    expected = [run_erasure(model, labels=labels[name], layers=[1]).layers.loss_increase[0] for name in labels]
    assert list(table.loss_increase) == pytest.approx(expected, abs=1e-5)


@pytest.mark.exhaustive
def test_loss_covers_the_generated_tokens():
    model, tokenizer = tiny_models.build_model(eos_token_id=None), tiny_models.build_tokenizer()
    options = {"split": np.where(IS_TEST, "test", "train"), "tokenizer": tokenizer, "position": "prompt_last"}
    result = probing.probe(model, TEXTS, LABELS, generation="greedy", max_new_tokens=3, **FAST_OPTIONS | options)
    rows = [
        (model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0].tolist(), [len(ids) - 1])
        for ids in tokenizer(TEXTS).input_ids
    ]
    assert_curve_matches_hooks(result, model, rows, one_hot(torch.tensor(LABELS)), [IS_TEST])


def test_unusable_settings_are_rejected_before_weights_are_loaded(llama, loaded_model_names):
    _, tokenizer, _ = build_circuit_model()
    words = [f"w{index}" for index in range(len(TEXTS))]
    for model, options, message in [
        (tiny_models.save_model("t5", "t5"), {}, "causal or masked language model"),
        (tiny_models.build_model("bert").bert, {}, "causal or masked language model"),
        (llama, {"site": "mlp_output"}, "site=block_output"),
        (llama, {"position": "text_all"}, "position=text_mean"),
        (llama, {"erasure_rows": 3}, "erasure_rows=3 is out of range"),
        (llama, {"texts": words, "tokenizer": tokenizer}, "first token"),
    ]:
        with pytest.raises(ProbingError, match=message):
            run_erasure(model, **options)
    with pytest.raises(ProbingError, match=r"erasure.*require the model"):
        probing.fit_probes(torch.randn(1, len(LABELS), 4), LABELS, erasure=True)
    assert not loaded_model_names


@pytest.mark.exhaustive
def test_missing_head_and_missing_eraser_are_reported(monkeypatch):
    model = tiny_models.build_model("bert")
    model.bert.save_pretrained("encoder")
    with monkeypatch.context() as patch, pytest.raises(ProbingError, match="requires a masked-LM head"):
        patch.setattr(stages, "fit_and_score", lambda *_: pytest.fail("The head must be checked before the fit."))
        run_erasure("encoder", layers=[0])
    result = run_erasure(model, erasure=False, layers=[0])
    assert result.summary["erasure"] is None
    with pytest.raises(ProbingError, match="erasure=True"):
        result.erase_concept(model)
