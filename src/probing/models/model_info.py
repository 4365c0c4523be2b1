"""The model metadata that a run stores. Field names are part of the stored format."""

from dataclasses import asdict, dataclass

from probing.runtime.files import hash_json


@dataclass(frozen=True)
class WeightsInfo:
    """Metadata that requires the loaded weights. `ModelLoader` caches it on disk, so a cached run loads no weights."""

    hash: str
    precision: str
    parameters: int  # the parameter count


@dataclass(frozen=True)
class Fingerprint:
    """The components that identify a model. `weights`, `tokenizer` and `chat_template` are hashes."""

    weights: str
    tokenizer: str
    chat_template: str | None  # None if the run uses no chat template
    config: dict[str, str]  # stored unhashed, because a later `transformers` release may add entries

    @property
    def hash(self) -> str:
        return hash_json(asdict(self))


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The description of a run's model.

    For a run on user-supplied activations, `revision` is a hash of the activations, and most other fields are None.
    """

    name: str | None = None
    revision: str | None
    adapter: str | None = None
    adapter_revision: str | None = None
    fingerprint: str | None = None
    fingerprint_parts: Fingerprint | None = None  # None in format 1
    precision: str | None = None  # the effective precision, such as nf4+bf16
    precision_setting: str | None = None  # the value of `precision=` that loads the model in the same way
    has_hooks: bool = False  # whether the caller's hooks ran, as under `ablate`; formats 1 and 2 did not record it
    family: str | None = None
    parameters: int | None = None  # the parameter count
    layers: int  # the layer count
    width: int  # the hidden size
