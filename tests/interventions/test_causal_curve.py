"""The causal curve, compared with one forward hook per row and layer, and on a model with a known circuit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, models, pre_tokenizers

import probing
from probing import ProbingError
from probing.config.presets import read_preset
from probing.interventions import causal_curve
from probing.interventions import module as intervention_module
from probing.models.lm_head import get_answer_token_ids
from probing.reporting.text.summary_table import build_summary_rows
from tests.helpers import tiny_models

QUESTION, ANSWERS = "Q: {text} So:", ["true", "false"]


@torch.no_grad()
def compute_reference_score(model, tokenizer, prompt, layer=0, token_index=0, steering_vector=0):
    """Return the log-odds of the first answer, with `steering_vector` added to one block's output at one token."""

    def add_vector(module, args, output):
        (output if torch.is_tensor(output) else output[0])[0, token_index] += steering_vector

    blocks = model.get_submodule(tiny_models.BLOCK_PATHS.get(model.config.model_type, "model.layers"))
    with blocks[layer].register_forward_hook(add_vector):
        input_ids = torch.tensor([tokenizer(prompt).input_ids], device=model.device)
        probabilities = model(input_ids, use_cache=False).logits[0, -1].double().softmax(0)
    true_ids, false_ids = get_answer_token_ids(tokenizer, ANSWERS)
    return (probabilities[true_ids].sum() / probabilities[false_ids].sum()).log().item()


def compute_reference_curve(model, tokenizer, question, texts, labels, is_test, layers):
    """Return, for each position, the class direction's AUC and effect at each of `layers`."""
    prompts = [question.format(text=text) for text in texts]
    suffix_length = len(question.partition("{text}")[2])
    text_last_indices = [tokenizer(prompt).char_to_token(len(prompt) - suffix_length - 1) for prompt in prompts]
    hidden_states = [
        tiny_models.compute_reference_activations(model, [ids], pool=lambda states: states)[:, 0]
        for ids in tokenizer(prompts).input_ids
    ]
    test_indices, test_labels = np.flatnonzero(is_test), labels[is_test]
    scores = np.array([compute_reference_score(model, tokenizer, prompts[row]) for row in test_indices])
    class_distance = scores[test_labels].mean() - scores[~test_labels].mean()
    curve = {}
    for position, token_indices in (("text_last", text_last_indices), ("last", [-1] * len(texts))):
        activations = torch.stack([states[:, index] for states, index in zip(hidden_states, token_indices)], 1)
        directions = activations[:, ~is_test & labels].mean(1) - activations[:, ~is_test & ~labels].mean(1)
        curve[position] = {"auc": [], "effect": []}
        for layer in layers:
            signs, direction = np.where(test_labels, -1, 1), directions[layer].to(model.device)
            patched_scores = [
                compute_reference_score(model, tokenizer, prompts[row], layer, token_indices[row], sign * direction)
                for row, sign in zip(test_indices, signs)
            ]
            projections = activations[layer, test_indices] @ directions[layer]
            curve[position]["effect"].append(np.mean(signs * (patched_scores - scores)) / class_distance)
            curve[position]["auc"].append(roc_auc_score(test_labels, projections))
    return curve


def assert_curve_close(result, expected_curve):
    for position, expected_lists in expected_curve.items():
        for name, expected in expected_lists.items():
            actual = result.summary["causal"]["positions"][position][name]
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def make_solvable_task(model, row_count=40):
    """Return texts, labels derived from the model's answers so that it can solve the task, and a test row mask."""
    texts = np.array([text[12:] for text in tiny_models.GEOGRAPHY.text[: 2 * row_count : 2]])
    tokenizer = tiny_models.build_tokenizer()
    scores = np.array([compute_reference_score(model, tokenizer, QUESTION.format(text=text)) for text in texts])
    return texts, scores > np.median(scores), np.arange(row_count) % 5 < 2


def run_causal_probe(model, texts, labels, is_test, **options):
    defaults = {
        "split": np.where(is_test, "test", "train"),
        "causal": True,
        "question": QUESTION,
        "answers": ANSWERS,
        "tokenizer": tiny_models.build_tokenizer(),
        "C": 1,
        "resamples": 200,
    }
    return probing.probe(model, texts, labels, **defaults | options)


def get_finding_text(result, kind):
    return " ".join(finding["text"] for finding in result.summary["findings"] if finding["kind"] == kind)


def raise_out_of_memory(*args):
    raise torch.OutOfMemoryError


@pytest.fixture
def recorded_batches(monkeypatch):
    """Return a list that receives `(is_tree, intervention_count)` for each patched forward pass."""
    batches = []

    def record_calls(function_name, is_tree):
        original_function = getattr(intervention_module, function_name)

        def record_batch(wrapper, interventions, steering_vectors):
            batches.append((is_tree, len(interventions)))
            return original_function(wrapper, interventions, steering_vectors)

        monkeypatch.setattr(intervention_module, function_name, record_batch)

    record_calls("run_patched_tree", is_tree=True)
    record_calls("run_patched_batch", is_tree=False)
    return batches


@pytest.mark.parametrize(
    ("family", "config_overrides", "expected_tree_flags"),
    [
        ("llama", {}, {True}),
        ("gpt2", {}, {True}),
        ("gpt_neox", {}, {True}),
        ("granite", {"logits_scaling": 4.0}, {True}),
        ("gemma2", {"sliding_window": 18, "final_logit_softcapping": 2.0}, {True, False}),
        ("bloom", {}, {False}),
        ("mamba", {}, {False}),
    ],
)
def test_effects_match_reference_hooks(device, recorded_batches, family, config_overrides, expected_tree_flags):
    model, tokenizer = tiny_models.build_model(family, **config_overrides).to(device), tiny_models.build_tokenizer()
    task = make_solvable_task(model)
    result = run_causal_probe(model, *task, token_budget=200)
    assert {is_tree for is_tree, _ in recorded_batches} == expected_tree_flags
    assert max(intervention_count for _, intervention_count in recorded_batches) > 4
    assert_curve_close(result, compute_reference_curve(model, tokenizer, QUESTION, *task, range(3)))


def test_trainer_does_not_move_model_submodules(monkeypatch):
    """Lightning moves the submodules of a LightningModule between devices, which has no visible effect on a CPU."""
    model, moved_modules, original_apply = tiny_models.build_model(), [], torch.nn.Module._apply
    monkeypatch.setattr(
        torch.nn.Module, "_apply", lambda self, *args: moved_modules.append(self) or original_apply(self, *args)
    )
    run_causal_probe(model, *make_solvable_task(model))
    assert {"ExtractionModule", "InterventionModule"} <= {type(module).__name__ for module in moved_modules}
    assert not set(moved_modules) & set(model.modules())


def test_effects_match_reference_hooks_in_pretrained_model(download_model):
    model_name, question = download_model("HuggingFaceTB/SmolLM2-135M"), read_preset("dataset", "geography")["question"]
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    pairs = ["Paris France", "Paris Peru", "Tokyo Japan", "Tokyo Spain", "Rome Italy", "Rome China"]
    pairs += ["Berlin Germany", "Berlin Brazil", "Madrid Spain", "Madrid India"]
    texts = np.array(["The city of {} is in {}.".format(*pair.split()) for pair in pairs])
    labels, is_test = np.arange(10) % 2 == 0, np.arange(10) >= 6
    result = run_causal_probe(model, texts, labels, is_test, question=question, tokenizer=tokenizer, layers=[13, 24])
    assert_curve_close(result, compute_reference_curve(model, tokenizer, question, texts, labels, is_test, [13, 24]))


def test_effects_are_unchanged_by_batch_halving(monkeypatch):
    model = tiny_models.build_model()
    task = make_solvable_task(model)
    expected = run_causal_probe(model, *task).summary["causal"]["positions"]
    run_patched_tree = intervention_module.run_patched_tree

    def run_with_memory_limit(wrapper, interventions, steering_vectors):
        if len(interventions) > 20:
            raise torch.OutOfMemoryError
        return run_patched_tree(wrapper, interventions, steering_vectors)

    monkeypatch.setattr(intervention_module, "run_patched_tree", run_with_memory_limit)
    assert_curve_close(run_causal_probe(model, *task), expected)


def test_effects_are_unchanged_by_user_hook():
    model = tiny_models.build_model()
    task = make_solvable_task(model)
    expected = run_causal_probe(model, *task).summary["causal"]["positions"]
    with model.model.layers[0].register_forward_hook(lambda *_: None):
        assert_curve_close(run_causal_probe(model, *task), expected)


def test_capability_detection_halves_token_budget_when_out_of_memory(monkeypatch):
    model, node_counts = tiny_models.build_model(), []
    task = make_solvable_task(model)
    expected = run_causal_probe(model, *task).summary["causal"]["positions"]
    detect_capabilities = intervention_module.detect_capabilities

    def detect_with_memory_limit(wrapper, node_count, depth):
        node_counts.append(node_count)
        if node_count > 128:
            raise torch.OutOfMemoryError
        return detect_capabilities(wrapper, node_count, depth)

    monkeypatch.setattr(intervention_module, "detect_capabilities", detect_with_memory_limit)
    assert_curve_close(run_causal_probe(model, *task, token_budget=512), expected)
    assert node_counts == [512, 256, 128]


def test_single_prompt_out_of_memory_raises(monkeypatch):
    model = tiny_models.build_model()
    monkeypatch.setattr(intervention_module, "run_patched_tree", raise_out_of_memory)
    monkeypatch.setattr(intervention_module, "run_patched_batch", raise_out_of_memory)
    with pytest.raises(ProbingError, match=r"dataset\.question.*\d+ tokens.*max_tokens"):
        run_causal_probe(model, *make_solvable_task(model))


@pytest.fixture
def recorded_plans(monkeypatch):
    """Return a list that receives the intervention plan of each causal run."""
    plans, build_interventions = [], causal_curve._InterventionPlan.build_interventions

    def record_plan(plan, extractor):
        plans.append(plan)
        return build_interventions(plan, extractor)

    monkeypatch.setattr(causal_curve._InterventionPlan, "build_interventions", record_plan)
    return plans


@pytest.mark.parametrize("split", ["holdout", "kfold"])
@pytest.mark.exhaustive
def test_plan_samples_test_rows_of_probe_split(recorded_plans, split):
    model = tiny_models.build_model()
    task = make_solvable_task(model, 60)
    causal_result, probe_result = (
        run_causal_probe(model, *task, split=split, causal_rows=12, causal=causal) for causal in (True, False)
    )
    pd.testing.assert_frame_equal(causal_result.predictions, probe_result.predictions)
    (plan,) = recorded_plans
    assert len(plan.examples) == 12
    assert set(plan.examples.source_indices) <= set(causal_result.predictions.row)
    assert (len(set(plan.split_indices)) > 1) == (split == "kfold")


def test_steering_vectors_ignore_test_labels_and_have_orthogonal_controls(recorded_plans):
    model = tiny_models.build_model()
    texts, labels, is_test = make_solvable_task(model, 60)
    for run_labels in (labels, labels ^ (np.arange(60) == 0)):  # Row 0 is a test row.
        run_causal_probe(model, texts, run_labels, is_test)
    original_plan, plan = recorded_plans
    assert torch.equal(plan.directions, original_plan.directions)
    direction, orthogonal, next_row_orthogonal = map(plan.build_steering_vector, (0, 1, 14))
    assert torch.isclose(orthogonal.norm(), direction.norm())
    assert abs(orthogonal @ direction) < 1e-5 * direction.norm() ** 2
    assert abs(torch.cosine_similarity(orthogonal, next_row_orthogonal, 0)) < 0.9


def build_known_circuit():
    """Return a model with a known circuit, its tokenizer, single-word texts and their labels.

    A word's embedding encodes its class in `unused_feature`. Block 2 recomputes the class into `used_feature`, the only
    feature that the LM head reads. The attention weights are zero, so the answer depends only on the last word.
    """
    unused_feature, used_feature, constant_feature, word_count = 0, 1, 2, 200
    vocabulary = {"?": 0, "true": 1, "false": 2, **{f"w{index}": 3 + index for index in range(word_count)}}
    backend = Tokenizer(models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="?")
    model = tiny_models.build_model(
        num_hidden_layers=6, vocab_size=len(vocabulary), tie_word_embeddings=False, hidden_act="relu"
    )
    for name, weight in model.named_parameters():
        weight.data.fill_("norm" in name)
    labels, embedding = np.arange(word_count) % 2 == 0, model.model.embed_tokens.weight.data
    # Block 2 computes the class as the product of features 3 and 4, so no linear direction of its inputs encodes it.
    class_signs, factor_signs = torch.tensor(2.0 * labels - 1), torch.tensor(np.arange(word_count) // 2 % 2 * 2.0 - 1)
    embedding[3:, unused_feature], embedding[:, constant_feature] = class_signs, 30
    embedding[3:, 3], embedding[3:, 4] = factor_signs, factor_signs * class_signs
    embedding[3:, 5:] = torch.randn(word_count, 27) / 10
    mlp = model.model.layers[2].mlp
    for neuron, (first_sign, second_sign) in enumerate([(1, 1), (-1, -1), (1, -1), (-1, 1)]):
        mlp.gate_proj.weight.data[neuron, 3:5] = torch.tensor([first_sign, second_sign])
        mlp.up_proj.weight.data[neuron, constant_feature] = 1
        mlp.down_proj.weight.data[used_feature, neuron] = first_sign * second_sign / 2
    model.lm_head.weight.data[1:3, used_feature] = torch.tensor([5.0, -5.0])
    return model, tokenizer, np.array([f"w{index}" for index in range(word_count)]), labels


def test_causal_curve_distinguishes_used_from_decodable_direction():
    model, tokenizer, texts, labels = build_known_circuit()
    result = run_causal_probe(model, texts, labels, np.arange(200) >= 120, question="{text}", tokenizer=tokenizer)
    assert result.layers.accuracy.tolist() == result.layers.direction_auc_last.tolist() == [1] * 6
    np.testing.assert_allclose(result.layers.effect_last, [0, 0, 1, 1, 1, 1], atol=0.02)
    assert result.points.concept_depth.layer == 0
    assert (result.use_depth.layer, result.use_depth.layer_interval) == (2, [2, 2])
    assert "layer 0" in repr(result)
    assert any("use depth" in line.lower() and "layer 2" in line for line in repr(result).splitlines())

    # Label bias can make the zero-shot score much lower than its AUC, so the summary reports both.
    biased_run = replace(result._run, baselines=replace(result._run.baselines, zero_shot=0.51))
    values = {row.name: row.value for row in build_summary_rows(biased_run)}
    assert (values["Zero-shot"], values["Zero-shot AUC"]) == ("0.510", "1.000")


def test_use_depth_of_layer_subset_requires_last_layer():
    model, tokenizer, texts, labels = build_known_circuit()
    with_last, without_last = (
        run_causal_probe(
            model, texts, labels, np.arange(200) >= 120, question="{text}", tokenizer=tokenizer, layers=layers
        )
        for layers in ([0, 4, 5], [0, 4])
    )
    assert (with_last.use_depth.layer, with_last.use_depth.layer_interval) == (4, [1, 4])
    assert without_last.use_depth is None and without_last.layers.effect_last[1] > 0.9
    assert "Add layer 5" in repr(without_last)


@pytest.mark.parametrize(
    ("seed_count", "min_undefined_count"), [(2, 2), pytest.param(20, 18, marks=pytest.mark.exhaustive)]
)
def test_random_labels_give_no_use_depth(seed_count, min_undefined_count):
    model, tokenizer, texts, labels = build_known_circuit()
    options = {"question": "{text}", "tokenizer": tokenizer, "layers": [0, 5]}
    results = [
        run_causal_probe(
            model, texts, np.random.default_rng(seed).permutation(labels), np.arange(200) >= 120, **options
        )
        for seed in range(seed_count)
    ]
    summaries = [result.summary for result in results if result.use_depth is None]
    assert len(summaries) >= min_undefined_count
    assert summaries[0]["causal"] is None and summaries[0]["findings"][0]["kind"] == "cannot_do_task"


def test_cannot_do_task_finding_names_max_tokens_after_truncation():
    model, tokenizer, texts, labels = build_known_circuit()
    options = {"question": "? {text}", "tokenizer": tokenizer, "max_tokens": 2}
    result = run_causal_probe(model, np.char.add("? ", texts), labels, np.arange(200) >= 120, **options)
    assert "max_tokens" in get_finding_text(result, "cannot_do_task")
    assert "80 test texts" in get_finding_text(result, "truncated")


def test_cannot_do_task_finding_names_answers_when_inverted():
    model, tokenizer, texts, labels = build_known_circuit()
    options = {"question": "{text}", "tokenizer": tokenizer, "classes": [False, True]}
    result = run_causal_probe(model, texts, labels, np.arange(200) >= 120, **options)
    assert "dataset.answers" in get_finding_text(result, "cannot_do_task")


@pytest.mark.parametrize(
    ("labels", "options", "pattern"),
    [
        ([0, 1], {"question": None}, r"causal=true.*dataset\.question="),
        ([0, 1, 2], {"answers": ["a", "b", "c"]}, r"classes.*\b3\b"),
        (["a", "b"], {}, r"dataset\.answers="),
        ([0.5, 1.5], {"task": "regression"}, "regression"),
    ],
)
def test_invalid_causal_settings_raise_before_model_loads(llama, loaded_model_names, labels, options, pattern):
    texts, is_test = tiny_models.GEOGRAPHY.text[:60], np.arange(60) >= 36
    with pytest.raises(ProbingError, match=pattern):
        run_causal_probe(llama, texts, labels * (60 // len(labels)), is_test, **options)
    assert not loaded_model_names


@pytest.mark.parametrize(
    "figures", ["blank", pytest.param("rendered", marks=[pytest.mark.drawn, pytest.mark.exhaustive])]
)
@pytest.mark.exhaustive
def test_cli_writes_causal_curve_to_all_reports(run_command, llama, capsys, loaded_model_names, figures):
    texts, labels, _ = make_solvable_task(tiny_models.build_model(), 60)
    pd.DataFrame({"text": texts, "label": labels}).to_csv("rows.csv")
    overrides = (
        f"model.name={llama}",
        "dataset.path=rows.csv",
        f"dataset.question='{QUESTION}'",
        "dataset.answers=[true,false]",
    )
    run_command("extract", *overrides, "causal=true")
    capsys.readouterr()
    run_command("train", "-m", *overrides, "probe.C=1", "causal=true,false", "hydra.sweep.dir=sweep")
    captured = capsys.readouterr()
    assert "use depth" in captured.out.lower() and "Extracting" not in captured.err
    table = pd.read_csv("sweep/summary.csv").set_index("causal")
    run_directory = Path("sweep", table.run[True])
    result = probing.load(run_directory)
    assert table.use_depth[True] == pytest.approx(result.use_depth.depth) and np.isnan(table.use_depth[False])
    assert table.zero_shot_auc[True] == result.summary["causal"]["answer_auc"]["value"] == 1
    assert result.summary["seconds"]["causal"] > 0 and len(result.plot().axes) == 2
    assert (run_directory / "figures/causal.pdf").exists()
    assert 'id="causal-figure"' in (run_directory / "report.html").read_text()
    effects = pd.read_csv(run_directory / "figures/causal.csv").set_index(["panel", "series"]).score.sort_index()
    assert sorted(effects["Causal effect", "Question's last token"]) == pytest.approx(sorted(result.layers.effect_last))
    assert "use depth" in Path("sweep/report.html").read_text().lower()
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars("causal/effect_last")
    assert [event.value for event in events] == pytest.approx(result.layers.effect_last.tolist())
