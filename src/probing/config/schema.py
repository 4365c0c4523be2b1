"""Every setting with its type and default. docs/configuration.md describes each one."""

import os
from dataclasses import dataclass, field
from typing import Any

from platformdirs import user_cache_path

CUSTOM_GRADER = "custom"  # The value of `generation.grader` in a run that the caller's function graded.

METADATA_SETTINGS = ("covariates", "subgroups")  # The dataset settings whose columns are neither input nor label.


@dataclass
class ModelConfig:
    name: str = ""
    id: str | None = None
    family: str | None = None
    revision: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None
    chat_template: bool = False
    chat_template_kwargs: Any = None  # A mapping. OmegaConf cannot override a None that is typed as a dict.
    system_prompt: str | None = None
    chat_date: str = "2024-07-26"  # The default date in Llama 3.1's chat template.
    trust_remote_code: bool = False
    device_map: str | None = None
    execution: str = "auto"
    max_memory_gb: float | None = None


@dataclass
class DatasetConfig:
    name: str | None = None
    category: str | None = None
    # Data source
    path: Any = None  # A path or a list of paths.
    test_path: Any = None
    format: str | None = None
    encoding: str = "utf-8"
    header: bool = True
    sheet: str | None = None
    subset: str | None = None
    hub_split: str = "train"
    url: str | None = None
    sha256: str | None = None
    terms: str | None = None
    accept_terms: bool = False
    # Column and row selection
    text: str = "text"
    label: Any = "label"  # A column, or a list of columns. `expand_targets` gives each run a single one.
    shared_labels: Any = None  # The label columns that share their rows and their split with `label`.
    covariates: Any = None
    subgroups: Any = None
    reference: str | None = None  # The column of correct answers. Grading then replaces the label column.
    pair: list[str] | None = None
    tools: str | None = "tools"  # The column of tool schemas. A column with the default name is optional.
    span: Any = None  # One column of substrings, or two columns of character offsets.
    group: str | None = None
    split: str | None = None
    classes: list[str] | None = None
    positive: str | None = None
    per_class: int | None = None
    limit: int | None = None
    skip_unlabelled: bool = False
    join_copies: bool = True
    scale: str = "auto"
    # Prompt construction
    strip: bool | str = "auto"
    special_tokens: str = "auto"
    word_spacing: str = "surface"  # "spaces" joins the words of a CoNLL-U sentence with spaces, like a word list.
    template: str = "{text}"
    question: str | None = None
    answers: list[str] | None = None


@dataclass
class NoiseConfig:
    name: str = "none"
    fraction: float = 0.0
    strings: list[str] | None = None


@dataclass
class GenerationConfig:
    name: str = "none"
    max_new_tokens: int = 64
    stop: Any = None  # A string or a list. None selects a line break, or no stop string with a chat template.
    temperature: float = 1.0
    sample_count: int = 1
    grader: str = "contains"


@dataclass
class ProbeConfig:
    kind: str = "logistic"
    pooling: str = "logmeanexp"  # Applies only if the position is token-pooled.
    C: Any = field(default_factory=lambda: [1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0])
    standardize: bool = True
    search_folds: int = 5
    mdl: bool = False
    memory_gb: float | None = None


@dataclass
class PointsConfig:
    jump: float = 1.1
    converge: float = 0.03
    concept: float = 0.9
    plateau: bool = True


@dataclass
class BaselinesConfig:
    zero_shot: bool = False
    untrained: bool = False


@dataclass
class AlsoReadConfig:
    positions: list[str] = field(default_factory=list)
    sites: list[str] = field(default_factory=list)


@dataclass
class TrainerConfig:
    accelerator: str = "auto"
    devices: int = 1


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    points: PointsConfig = field(default_factory=PointsConfig)
    baselines: BaselinesConfig = field(default_factory=BaselinesConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    also_read: AlsoReadConfig = field(default_factory=AlsoReadConfig)
    precision: str = "auto"
    protocol: str = "standard"
    task: str = "classification"
    metric: str = "auto"
    site: str = "block_output"
    position: str = "auto"
    layers: list[int] | None = None
    max_tokens: int | None = None
    token_budget: int | None = None
    causal: bool = False
    causal_rows: int = 200
    erasure: bool = False
    erasure_rows: int | None = None
    split: str = "holdout"
    test_size: float = 0.4
    folds: int = 5
    resamples: int = 1000
    transfer: list[str] = field(default_factory=list)
    seed: int = 0
    data_dir: str = field(default_factory=lambda: _get_default_directory("PROBING_DATA_DIR", "data"))
    cache_dir: str = field(default_factory=lambda: _get_default_directory("PROBING_CACHE_DIR", "vectors"))

    @property
    def generates_responses(self) -> bool:
        return self.generation.name != "none"

    @property
    def grades_responses(self) -> bool:
        return self.dataset.reference is not None or self.generation.grader == CUSTOM_GRADER

    @property
    def needs_zero_shot_logits(self) -> bool:
        return self.causal or self.baselines.zero_shot


def is_token_pooled(position: str) -> bool:
    """Return whether `position` is "all" or "NAME_all", for which the probe combines the scores of several tokens."""
    return position.rpartition("_")[2] == "all"


def as_list(value: object) -> list[str]:
    """Return the value of a setting that accepts a string, a list or None as a list of strings."""
    if not value:
        return []
    return [str(name) for name in value] if isinstance(value, list) else [str(value)]


def _get_default_directory(environment_variable: str, subdirectory: str) -> str:
    return os.environ.get(environment_variable) or str(user_cache_path("concept-depth") / subdirectory)
