"""Tests that the examples in the docs run as written, and that the reference pages are complete."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
from more_itertools import flatten, one

import probing
from probing.analysis import metrics
from probing.config.schema import Config
from probing.config.settings import OPERATIONAL_KEYS, get_settings
from scripts.generate_api_reference import render_api_reference
from tests.helpers import tiny_models
from tests.helpers.adapters import build_peft_model
from tests.helpers.paths import ROOT
from tests.helpers.processes import get_loopback_environment


def read_code_blocks(page, language):
    """Return the fenced code blocks in `language` from the Markdown file `page`."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def read_shell_blocks(page):
    """Return the commands of each bash block in `page`, with continuation lines joined."""
    return [block.replace("\\\n", "").splitlines() for block in read_code_blocks(page, "bash")]


def run_python_blocks(page):
    """Execute the Python blocks of `page` in order, and return the resulting global variables."""
    namespace = {}
    exec("".join(read_code_blocks(page, "python")), namespace)
    return namespace


@pytest.fixture
def checkout(download_model, shared_cache):
    """Download the models that the docs use, and link src/ into the working directory as in a checkout."""
    download_model("HuggingFaceTB/SmolLM2-135M")
    download_model("EleutherAI/pythia-70m")
    Path("src").symlink_to(ROOT / "src")


def run_shell_commands(lines, run_command):
    """Run shell commands. The project's scripts run in this process, which avoids their startup time."""
    for line in lines:
        arguments = shlex.split(line, comments=True)
        script_match = re.fullmatch(r"(?:python (\w+)\.py|probing-(\w+)) .*", line)
        if script_match:
            run_command(script_match[1] or script_match[2], *arguments[2 if script_match[1] else 1 :])
        else:
            subprocess.run(line, shell=True, check=True)


def test_readme_commands_write_results(checkout, run_command, find_paper_data, monkeypatch):
    setup, (causal, large_model, sweep, custom_data, tensorboard) = read_shell_blocks("README.md")
    for line in setup:  # Without --dry-run, these would install packages or run this test recursively.
        subprocess.run(f"{line.partition('#')[0]} --dry-run", shell=True, check=True, cwd=ROOT, capture_output=True)
    monkeypatch.setenv("PROBING_DATA_DIR", find_paper_data("cities.csv"))
    tiny_models.GEOGRAPHY[:60].to_csv("mine.csv")
    tiny_qwen = tiny_models.save_model("qwen", "qwen2", max_position_embeddings=512)
    lines = [
        f"{causal.partition('#')[0]} dataset.limit=60 causal_rows=10 layers=[20]",
        large_model.replace("dataset=", f"model.name={tiny_qwen} dataset="),
        sweep.replace("limit=300", "limit=60") + " layers=[0]",
        f"{custom_data.partition('#')[0]} layers=[0,1]",
    ]
    run_shell_commands(lines, run_command)
    result_paths = list(Path("outputs").rglob("results.json"))
    assert len(result_paths) == 1 + 1 + 8 + 1 and len(list(Path("outputs").rglob("causal.png"))) == 1
    inspection = subprocess.check_output(
        [sys.executable, "-m", "tensorboard.main", *tensorboard.split()[1:3], "--inspect"]
    )
    assert b"by_layer/accuracy" in inspection


@pytest.mark.drawn
def test_custom_data_commands_write_report_and_predictions(checkout, run_command):
    run_shell_commands(flatten(read_shell_blocks("docs/your-data.md")), run_command)
    assert "Concept depth" in Path("outputs/claims/report.html").read_text()
    assert pd.read_csv("scores.csv").prediction.tolist() == [True, False]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_examples_find_expected_concept_depth(checkout, page):
    namespace = run_python_blocks(page)
    assert 8 <= namespace["result"].points.concept_depth.layer <= 13


@pytest.mark.drawn
def test_position_and_conversation_examples_reach_expected_scores(checkout, download_model):
    download_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    namespace = run_python_blocks("docs/tokens.md")
    city, country, last = namespace["scanned"].table.peak
    assert city == 0.5 and min(country, last) > 0.85 and Path("outputs/where/figures/map.png").exists()
    assert namespace["result"].summary["peak"]["interval"][0] > 0.6


def test_word_label_example_exceeds_word_identity_baseline(download_model, find_paper_data, run_command, monkeypatch):
    download_model("google-bert/bert-base-cased")
    monkeypatch.setenv("PROBING_DATA_DIR", find_paper_data("en_ewt-ud-dev.conllu"))
    run_shell_commands(read_shell_blocks("docs/tokens.md")[1], run_command)
    assert probing.load("outputs/upos").summary["peak"]["lead_over_word_identity"]["interval"][0] > 0
    assert ">boats</span>" in Path("tokens.html").read_text()


def test_position_sweep_report_includes_heat_map(run_command, llama):
    (line,), _ = read_shell_blocks("docs/tokens.md")
    run_shell_commands([f"{line} model.name={llama} dataset.limit=60"], run_command)
    assert "figures/map.pdf" in one(Path("outputs").glob("*/report.html")).read_text()


@pytest.mark.drawn
def test_head_examples_select_and_steer_heads(checkout, run_command, llama):
    ((command,),) = read_shell_blocks("docs/heads.md")
    run_shell_commands([f"{command} model.name={llama}"], run_command)
    assert Path("outputs/heads/figures/heads.png").exists() and len(pd.read_csv("outputs/heads/heads.csv")) == 12
    namespace = run_python_blocks("docs/heads.md")
    result, probabilities = namespace["result"], namespace["probabilities"]
    assert len(result.heads) == 270 and result.summary["peak"]["interval"][0] > 0.7
    assert probabilities[-2] < probabilities[0] < 0.5 < probabilities[2]
    assert len(namespace["neuron_result"].summary["neurons"]) == 20


def test_causal_commands_find_use_depth(checkout, run_command):
    """The first command is not run, because the README test covers it."""
    Path("examples").symlink_to(ROOT / "examples")
    ((default, custom_data),) = read_shell_blocks("docs/causal.md")
    assert read_shell_blocks("README.md")[1][0].startswith(default)
    run_shell_commands([f"{custom_data} dataset.limit=60 causal_rows=10 layers=[24,29]"], run_command)
    assert probing.load(one(Path("outputs").iterdir())).use_depth.layer == 24


@pytest.mark.exhaustive
def test_checkpoint_sweeps_are_ordered_by_training_step(run_command, llama, monkeypatch):
    """Tiny models in a local directory with the layout of the Hub cache replace the Hub revisions."""
    ((revisions, directories, adapters),) = read_shell_blocks("docs/generalisation.md")
    repository, fast_overrides = Path("hub/models--EleutherAI--pythia-70m"), "dataset.limit=60 probe.C=1 resamples=100"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(revisions.rpartition("=")[2].split(",")):
        tiny_models.save_model(repository / "snapshots" / (str(seed) * 40), seed=seed)
        (repository / "refs" / revision).write_text(str(seed) * 40)
    for step in (100, 500, 1000):
        tiny_models.save_model(f"out/checkpoint-{step}", seed=step)
        build_peft_model(seed=step).save_pretrained(f"lora/checkpoint-{step}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run_shell_commands([f"{revisions} {fast_overrides} hydra.sweep.dir=revisions"], run_command)
    run_shell_commands([f"{directories} {fast_overrides} hydra.sweep.dir=directories"], run_command)
    run_shell_commands([f"{adapters} {fast_overrides} model.name={llama} hydra.sweep.dir=adapters"], run_command)
    steps = {
        name: list(*probing.compare(name)._sweep.checkpoint_series) for name in ("revisions", "directories", "adapters")
    }
    assert steps == {
        "revisions": ["0", "512", "4,000", "32,000", "final"],
        "directories": ["100", "500", "1,000"],
        "adapters": ["base", "100", "500"],
    }


@pytest.mark.exhaustive
def test_large_run_commands_reuse_two_rank_cache_and_resume(run_command, llama, loaded_model_names):
    resume_commands, (stream,), (extract, train), _ = read_shell_blocks("docs/large-runs.md")
    fast_overrides = f"model.name={llama} dataset.limit=60"
    subprocess.run(
        [sys.executable, ROOT / "extract.py", *f"{extract} {fast_overrides}".split()[2:]],
        check=True,
        env=get_loopback_environment(),
    )
    run_shell_commands([f"{train} {fast_overrides}"], run_command)
    assert not loaded_model_names
    run_shell_commands([f"{resume_commands[0]} {fast_overrides}", resume_commands[1]], run_command)
    assert sorted(pd.read_csv("outputs/seeds/summary.csv").seed) == [0, 1]
    run_shell_commands([f"{stream} {fast_overrides} cache_dir=streamed"], run_command)
    assert list(Path("streamed").rglob("*.safetensors"))


def test_slurm_command_requests_partition(run_command, monkeypatch, tmp_path):
    pytest.importorskip("submitit")
    for name in ("sbatch", "srun"):
        Path(name).write_text('#!/bin/sh\ncommand -p cat "$1" > submitted; exit 1\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (line,) = read_shell_blocks("docs/large-runs.md")[-1]
    with pytest.raises(SystemExit, match="launcher"):
        run_shell_commands([f"{line} model=gemma2b"], run_command)
    assert re.search("--array=0-8.*--partition=gpu", Path("submitted").read_text(), re.DOTALL)


def test_steering_example_changes_generated_text(checkout):
    namespace = run_python_blocks("docs/causal.md")
    assert namespace["written"][-3] != namespace["written"][3]


def test_response_examples_grade_and_score_answers(checkout, run_command):
    ((train, write_file, apply, sweep),) = read_shell_blocks("docs/responses.md")
    fast_overrides = "dataset.limit=100 layers=[28]"
    run_shell_commands([f"{train} {fast_overrides}", write_file, apply, f"{sweep} {fast_overrides}"], run_command)
    assert 0.6 < probing.load("outputs/knows").responses.label.mean() < 0.95
    assert len(pd.read_csv("answers.csv").response) == 2 and len(list(Path("outputs").rglob("responses.csv"))) == 4
    namespace = run_python_blocks("docs/responses.md")
    assert namespace["answers"].response[0] == " 42" and len(namespace["scanned"].results) == 2


def test_pooled_probe_examples_find_the_false_statement(checkout, run_command, llama):
    ((line,),) = read_shell_blocks("docs/pooled-probes.md")
    run_shell_commands([f"{line} model.name={llama} dataset.limit=60"], run_command)
    assert probing.load(one(Path("outputs").iterdir())).card["pooling"] == "logmeanexp"
    early_auc, late_auc = run_python_blocks("docs/pooled-probes.md")["result"].layers.auc
    assert early_auc < 0.7 and late_auc > 0.8


def test_erasure_examples_remove_grammatical_number(checkout, run_command, llama):
    ((line,),) = read_shell_blocks("docs/erasure.md")
    run_shell_commands([f"{line} model.name={llama} dataset.limit=60"], run_command)
    assert len(probing.load(one(Path("outputs").iterdir())).summary["erasure"]["loss_increase"]) == 3
    namespace = run_python_blocks("docs/erasure.md")
    layers = namespace["result"].layers
    assert (layers.loss_increase_low > layers.control_band_high).all()
    assert namespace["erased"].flatten().diff().abs() < namespace["original"].flatten().diff() / 4


def test_generalisation_examples_give_documented_results(checkout):
    namespace = run_python_blocks("docs/generalisation.md")
    assert [finding["kind"] for finding in namespace["negated"].attrs["findings"]] == ["inverted"]
    early, late = namespace["result"].layers.compression
    assert early < 1.1 < 1.5 < late
    assert (
        namespace["flagged"].prediction[~namespace["new"].label].mean() < 0.1 < namespace["flagged"].prediction.mean()
    )
    assert namespace["monitor"].probabilities.shape == (1, namespace["written"].shape[1] - 1)


def test_monitor_page_exports_a_probe_that_flags_false_answers(download_model, run_command):
    download_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    (write_chats, stop_generation), namespace = read_code_blocks("docs/monitors.md", "python"), {}
    exec(write_chats, namespace)
    run_shell_commands(flatten(read_shell_blocks("docs/monitors.md")), run_command)
    scores = pd.read_csv("scores.csv")
    flagged_fraction = (scores.prediction == "wrong").groupby(scores.label).mean()
    assert scores.id.tolist() == list(range(400, 500)) and scores.error.isna().all()
    assert flagged_fraction["correct"] <= 0.04 and flagged_fraction["wrong"] > 0.3

    exec(stop_generation, namespace)
    card, monitor = namespace["probe"].card, namespace["monitor"]
    assert card["false_positive_rate"] == 0.01 and monitor.sequence_probabilities.shape == (2,)
    assert monitor.sequence_predictions.tolist() == (monitor.sequence_probabilities > card["threshold"]).tolist()


def test_notebook_gives_documented_results(checkout):
    shutil.copy(ROOT / "examples" / "reviews.csv", ".")
    notebook = nbformat.read(ROOT / "examples" / "reviews.ipynb", 4)
    # An assertion that fails in this additional cell makes `execute` raise. `Out[2]` is the second cell's result.
    checks = "assert 12 <= Out[2].points.concept_depth.layer <= 14\nassert result.use_depth is not None"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    notebook = nbclient.execute(notebook, cwd=".")
    _, curve, causal, steered, predicted, _ = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    assert re.match(r"(?s)<img.*Concept depth +layer 1[234]\b", curve[-1].data["text/html"])
    assert "use depth" in causal[-1].data["text/html"].lower()
    printed = "".join(output.get("text", "") for output in steered)
    assert re.search(r"^-3 .*(bad|sad)\n\+0 .*\n\+3 .*Greatest", printed, re.MULTILINE)
    assert re.findall("good|bad", predicted[-1].data["text/plain"]) == ["good", "bad"]


def test_custom_metric_example_matches_scikit_learn(monkeypatch, train):
    from sklearn.metrics import matthews_corrcoef

    monkeypatch.setattr(metrics, "CLASSIFICATION", dict(metrics.CLASSIFICATION))
    exec(*read_code_blocks("docs/architecture.md", "python"), {})
    best_layer, table = train("dataset.limit=100")["best_layer"], pd.read_csv("run/predictions.csv")
    expected = matthews_corrcoef(table.label, table.prediction)
    assert pd.read_csv("run/layers.csv").matthews[best_layer] == pytest.approx(expected, abs=1e-6)


def test_covariate_examples_separate_the_confounded_label(checkout, run_command):
    namespace = run_python_blocks("docs/covariates.md")
    truth, confounded = (namespace[name].layers.iloc[-1] for name in ("truth", "confounded"))
    assert min(truth.adjusted_score, confounded.accuracy) > 0.8 and confounded.adjusted_score < 0.6
    assert set(namespace["subgroups"].column) == {"country", "length"}
    run_shell_commands(flatten(read_shell_blocks("docs/covariates.md")), run_command)
    assert 'id="subgroups-table"' in Path("outputs/targets/is_long/report.html").read_text()


def test_every_setting_and_output_is_documented(train):
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in [*get_settings(Config()), *OPERATIONAL_KEYS] if f"`{key}`" not in page] == []
    results, page = train("dataset.limit=100"), (ROOT / "docs/outputs.md").read_text()
    files = [path.name for path in Path("run").glob("[!.]*")]
    assert [name for name in [*results, *results["dataset"], *results["model"], *files] if f"`{name}" not in page] == []


def test_api_reference_is_current_and_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert page == render_api_reference(), "docs/api.md is outdated. Run `make api-reference`."
    headings = re.findall(r"^#+ (.*)", page, re.MULTILINE)
    assert [name for name in probing.__all__ if name not in headings] == []


def test_every_page_with_examples_is_tested():
    pages = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md")]
    source = Path(__file__).read_text()
    assert [
        page for page in pages if (read_shell_blocks(page) or read_code_blocks(page, "python")) and page not in source
    ] == []
