"""The commands, from their arguments to their output files and error messages."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import probing
from probing.config.interpolation import resolve_interpolations
from probing.config.presets import CONFIG_DIRECTORY, build_config
from probing.config.settings import flatten_settings, get_settings
from probing.models.loading.loader import clear_model_cache
from probing.runs import manifest
from tests.helpers import tiny_models
from tests.helpers.paths import ROOT

ROW_LIMIT = "dataset.limit=100"
STORED_RUN = ROOT / "tests/stored/format1/run"
MODEL_LIBRARIES = {"lightning", "transformers", "torchmetrics", "sklearn", "scipy"}


def without_timings(results):
    return {key: value for key, value in results.items() if key not in ("seconds", "cache_hit")}


def test_train_script_runs_qwen14b_and_coinflip_presets(tmp_path, find_paper_data):
    model = tiny_models.save_model(tmp_path / "qwen", "qwen2", max_position_embeddings=512)
    data_dir = find_paper_data("coin_flip.json")
    arguments = ["model=qwen14b", "dataset=coinflip", f"model.name={model}", f"data_dir={data_dir}"]
    process = subprocess.run(
        [sys.executable, ROOT / "train.py", *arguments], capture_output=True, text=True, check=True
    )
    (run,) = Path("outputs").glob("*_qwen14b_coinflip_*")
    results = json.loads((run / "results.json").read_text())
    assert (results["dataset"]["test_rows"], len(results["layers"])) == (200, 3)
    assert set(results["seconds"]) == {"load_model", "generate", "extract", "fit", "causal", "erasure", "total"}
    assert f"tensorboard --logdir {run}" in process.stdout
    assert [line.split()[0] for line in process.stderr.splitlines()] == ["Extracting", "Loading"], (
        "libraries must not log"
    )
    assert "Published" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "arguments", "expected_output", "excluded_modules"),
    [
        ("train", ["--help"], "dataset", {"torch", "pandas", "numpy"}),
        ("report", ["--help"], "DIR", {"torch", "pandas", "numpy"}),
        ("apply", ["--help"], "FILE", {"torch", "pandas", "numpy"}),
        ("train", ["dataset.path=bad.csv"], "'text'", {"torch", "matplotlib", *MODEL_LIBRARIES}),
        ("apply", ["run", "bad.csv"], "'text'", {"torch", "matplotlib", *MODEL_LIBRARIES}),
        ("report", ["run"], "report.html", MODEL_LIBRARIES),
    ],
)
@pytest.mark.exhaustive
def test_command_imports_only_required_libraries(name, arguments, expected_output, excluded_modules, tmp_path):
    shutil.copytree(STORED_RUN, tmp_path / "run")
    (tmp_path / "bad.csv").write_text("one,two\na,b\n")
    script = Path(sys.executable).with_name(f"probing-{name}")
    process = subprocess.run(
        [sys.executable, "-Ximporttime", script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    imported = set(re.findall(r"^import time:.*\| +(\w+)", process.stderr, re.MULTILINE))
    assert expected_output in process.stdout + process.stderr
    assert "probing" in imported and not imported & excluded_modules


@pytest.mark.parametrize(
    "preset", sorted(CONFIG_DIRECTORY.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
@pytest.mark.exhaustive
def test_preset_values_reach_composed_config(preset, run_command, capsys):
    required_overrides = {"hf": ["model.name=x"], "file": ["dataset.path=x"], "hub": ["dataset.path=x"]}.get(
        preset.stem, []
    )
    run_command("train", f"{preset.parent.name}={preset.stem}", *required_overrides, "--cfg", "job")
    config = build_config(resolve_interpolations(OmegaConf.create(capsys.readouterr().out)))
    group, preset_values = preset.parent.name, OmegaConf.to_container(OmegaConf.load(preset))
    preset_values.pop("hydra", None)
    preset_settings = flatten_settings(
        {group: preset_values} if group in ("model", "dataset", "noise", "generation") else preset_values
    )
    differing_keys = {
        key for key, value in preset_settings.items() if get_settings(config)[key] not in (value, [value])
    }
    assert differing_keys == {override.partition("=")[0] for override in required_overrides}
    assert required_overrides or group == "experiment" or preset.stem in preset_settings.values()


def test_train_reuses_cache_from_extract(run_command, train, llama, loaded_model_names):
    options = ROW_LIMIT, "baselines.zero_shot=true", "transfer=[geography]"
    run_command("extract", "model=hf", f"model.name={llama}", *options)
    assert [path.name for path in Path().iterdir()] == ["cache"]
    clear_model_cache()
    assert train(*options)["cache_hit"]
    assert len(loaded_model_names) == 1


def test_train_is_deterministic(train):
    first = train(ROW_LIMIT, "noise=half", directory="first")
    Path("cache").rename("old_cache")
    assert without_timings(train(ROW_LIMIT, "noise=half", directory="second")) == without_timings(first)
    assert Path("first/predictions.csv").read_bytes() == Path("second/predictions.csv").read_bytes()


def test_finished_run_is_not_repeated_or_overwritten(train):
    first = train(ROW_LIMIT)
    assert train(ROW_LIMIT, "token_budget=50") == first
    with pytest.raises(SystemExit, match="different run"):
        train(ROW_LIMIT, "seed=1")
    assert json.loads(Path("run/results.json").read_text()) == first


def test_failed_write_leaves_no_results_file_and_can_be_retried(train, monkeypatch):
    def raise_disk_full(path, write_atomically=manifest.write_atomically):
        if path.name == "report.html":
            raise OSError(28, "No space left on device")
        return write_atomically(path)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(manifest, "write_atomically", raise_disk_full)
        train(ROW_LIMIT)
    assert Path("run/layers.csv").exists() and not Path("run/results.json").exists()
    assert train(ROW_LIMIT)["cache_hit"]
    assert not Path("run/unfinished.txt").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sede=1", "sede.*seed"),
        ("+dataset.colour=1", "dataset.colour"),
        ("seed=many", "seed.*'many'"),
        ("test_size=40", "test_size=40.0"),
        ("points.jump=inf", "points.jump=inf"),
        ("probe.C=-1", "probe.C=-1"),
        ("site=mlp", "site=mlp.*block_output"),
        ("dataset=city", "dataset/city.*cities"),
        ("dataset=file", "dataset.path"),
        ("dataset.template=Is it so?", "field"),
        ("dataset.template={text", "brace"),
        ("dataset.template={txet}", "'txet'"),
        ("transfer=[nothing]", "transfer: nothing.*cities"),
        ("trainer.devices=2", "trainer.devices.*extract"),
        ("seed=1,2", "--multirun"),
    ],
)
def test_invalid_override_exits_with_one_line_before_model_loads(train, loaded_model_names, capsys, override, message):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}") as error_info:
        train(override)
    assert "\n" not in error_info.value.code and not capsys.readouterr().err
    assert not loaded_model_names and not Path("run").exists()


def test_templates_and_paths_need_no_hydra_quotes(train):
    name, template = "données (2).csv", 'Say, is "{text}" true?'
    tiny_models.GEOGRAPHY[:60].to_csv(name)
    config = train("dataset=file", f"dataset.path={name}", f"dataset.template={template}")["config"]
    assert (config["dataset"]["path"], config["dataset"]["template"]) == (name, template)


def test_model_name_and_dataset_path_replace_default_presets(run_command, llama):
    tiny_models.GEOGRAPHY[:60].to_csv("claims.csv")
    run_command("train", f"model.name={llama}", "dataset.path=claims.csv", "hydra.run.dir=run")
    config = probing.load("run").summary["config"]
    assert (config["model"]["id"], config["dataset"]["name"], config["dataset"]["group"]) == ("llama", "claims", None)


def test_dataset_path_overrides_preset_download(train):
    tiny_models.GEOGRAPHY[:60].rename(columns={"text": "statement"}).to_csv("claims.csv")
    assert train("dataset=cities", "dataset.path=claims.csv")["dataset"]["rows"] == 60


def test_sweep_rejects_unquoted_templates(run_command):
    with pytest.raises(SystemExit, match=r"quote.*dataset.template"):
        run_command("train", "-m", "dataset.template=A {text},B {text}")


def test_config_directory_adds_presets_but_cannot_shadow_builtin(run_command, llama):
    Path("presets/model").mkdir(parents=True)
    for name in ("small", "gpt2"):
        Path(f"presets/model/{name}.yaml").write_text(f"name: {llama}\n")
    run_command("train", "--config-dir", "presets", "model=small", ROW_LIMIT, "hydra.run.dir=run")
    assert probing.load("run").card["model"] == llama
    with pytest.raises(SystemExit, match=r"gpt2\.yaml.*built-in"):
        run_command("train", "--config-dir", "presets", "model=gpt2")
