"""Command-line overrides reach the job's config unchanged."""

from pathlib import Path

import pytest

from probing.cli.arguments import normalize_arguments
from probing.config.presets import build_config_from_options


@pytest.fixture
def compose_configs(run_command, monkeypatch):
    """Return a function that runs `probing-train` without training, and returns the config of each job."""

    def compose_job_configs(*arguments):
        configs = []
        monkeypatch.setattr("probing.cli.jobs.run_training_job", lambda config, *_: configs.append(config))
        run_command("train", *arguments, "hydra.sweeper.report=false")
        return configs

    return compose_job_configs


@pytest.mark.parametrize("template", ["${text}", "Cost: ${text} ", "${seed}, {text}", "${a b} {text}", "{text} ${{"])
@pytest.mark.exhaustive
def test_template_keeps_dollar_sign_before_field(compose_configs, template):
    assert compose_configs(f"dataset.template={template}")[0].dataset.template == template
    assert compose_configs("-m", f'dataset.template="{template}","{{text}}"')[0].dataset.template == template
    assert build_config_from_options("gpt2", {"template": template}).dataset.template == template


def test_keyword_options_are_not_interpolated():
    assert build_config_from_options("gpt2", {"cache_dir": r"a\${seed}${seed}"}).cache_dir == r"a\${seed}${seed}"


def test_interpolation_applies_except_to_literal_text_keys(compose_configs):
    (config,) = compose_configs("seed=3", "cache_dir=cache${seed}", "dataset.classes=[${seed},b]")
    assert (config.cache_dir, config.dataset.classes) == ("cache3", ["${seed}", "b"])


@pytest.mark.parametrize("value", ["1.10", "007", "1234e5", "1_000", "true", "inf", "2.0"])
def test_string_setting_preserves_numeric_literal(compose_configs, value):
    keys = "model.revision", "++dataset.positive", "dataset.text", "dataset.path"
    (config,) = compose_configs(*(f"{key}={value}" for key in keys), f"dataset.classes=[{value}, 2.1]")
    dataset = config.dataset
    assert {config.model.revision, dataset.positive, dataset.text, dataset.path} == {value}
    assert dataset.classes == [value, "2.1"]


@pytest.mark.parametrize("names", [["positiv", "négatif"], ["<=50K", ">50K"], ["Yes!", "not so"]])
def test_list_elements_need_no_hydra_quotes(compose_configs, names):
    (config,) = compose_configs(
        f"dataset.classes=[{', '.join(names)}]", "dataset.path=[2024] a.csv", "dataset.text=cost ${x}"
    )
    assert (config.dataset.classes, config.dataset.path, config.dataset.text) == (names, "[2024] a.csv", "cost ${x}")


def test_output_directory_preserves_numeric_literal_and_interpolation():
    overrides = ["hydra.run.dir=2024_01", "hydra.sweep.dir=out/${now:%H,%M}"]
    assert normalize_arguments(overrides) == ['hydra.run.dir="2024_01"', overrides[1]]


def test_sweep_preserves_numeric_literals(compose_configs):
    assert [config.model.revision for config in compose_configs("-m", "model.revision=1.1,1.10,null")] == [
        "1.1",
        "1.10",
        None,
    ]


def test_user_preset_preserves_literal_text_and_rejects_lossy_numbers(compose_configs):
    Path("presets/dataset").mkdir(parents=True)
    Path("presets/dataset/prices.yaml").write_text(
        "template: 'Cost: ${text}'\npath: data${seed}.csv\nclasses: [1, 2]\n"
    )
    dataset = compose_configs("--config-dir", "presets", "dataset=prices")[0].dataset
    assert (dataset.template, dataset.path) == ("Cost: ${text}", "data0.csv")
    Path("presets/dataset/prices.yaml").write_text("classes: [2.1, 2.10]\n")
    with pytest.raises(SystemExit, match=r'classes.*"2\.10"'):
        compose_configs("--config-dir", "presets", "dataset=prices")


@pytest.mark.parametrize("arguments", [["++model.name=org/other"], ["model=gpt2", "model.name=org/other"]])
def test_model_name_override_resets_preset_id_and_family(compose_configs, arguments):
    model = compose_configs(*arguments)[0].model
    assert (model.id, model.family) == ("other", None)


def test_flag_between_overrides_is_accepted(compose_configs):
    assert [config.seed for config in compose_configs("folds=3", "-m", "seed=1,2")] == [1, 2]


@pytest.mark.parametrize(
    ("flags", "value", "expected"),
    [
        ([], "Yes,no.\\nSo", ["Yes,no.\nSo"]),
        (["-m"], "Be brief, and kind.", ["Be brief, and kind."]),
        (["-m"], "Be brief,Be kind", ["Be brief", "Be kind"]),
    ],
)
def test_system_prompt_splits_on_commas_only_in_sweep_syntax(run_command, monkeypatch, flags, value, expected):
    prompts = []
    monkeypatch.setattr(
        "probing.cli.jobs.run_extraction_job", lambda config, *_: prompts.append(config.model.system_prompt)
    )
    run_command("extract", *flags, f"model.system_prompt={value}")
    assert prompts == expected
