"""Conversion of one probe of a run to a self-contained file, and back."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from pydantic import TypeAdapter

from probing.data.prompts import is_identity_template
from probing.models.model_info import ModelInfo
from probing.probes.results import LayerProbes
from probing.runs.record import Run
from probing.runs.serialization import build_probe_metadata, parse_probes, serialize_probes
from probing.runs.stored import Json
from probing.runs.stored_probe import FILE_TYPE, read_stored_probe, translate_probe_file_errors
from probing.runtime.checksums import serialize_with_checksum
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.runtime.files import check_writable, write_atomically
from probing.tokenization.spec import ExtractionSpec

logger = get_logger(__name__)


@dataclass(frozen=True)
class ExportedProbe:
    """The content of an exported probe file. Its first five fields are the part of `Run` that inference uses."""

    model: ModelInfo
    spec: ExtractionSpec
    probes: LayerProbes  # A single layer.
    best_layer: int
    is_positive_class_guessed: bool
    false_positive_rate: float | None  # The default of `predict`.
    metadata: Json


type ProbeSource = Run | ExportedProbe


def compute_default_threshold(source: ProbeSource) -> float | None:
    """Return the logit threshold of a probe that was exported with a `false_positive_rate`, or else None."""
    if not isinstance(source, ExportedProbe) or source.false_positive_rate is None:
        return None
    return source.probes.compute_threshold(source.best_layer, source.false_positive_rate)


def write_exported_probe(
    run: Run, path: Path, layer: int, false_positive_rate: float | None, has_positive: bool
) -> None:
    """Write the probe of `layer` to `path`. `has_positive` is True if the caller confirmed the positive class."""
    _check_output_path(path)
    probes, negatives = run.probes, run.probes.held_out_negatives
    if negatives is not None:  # Sorting removes the link between a logit and its training row.
        negatives = negatives[probes.layers.index(layer), None].sort().values
    layer_probes = replace(
        probes, probe=probes.select_layers([layer]), layers=[layer], directions=None, held_out_negatives=negatives
    )
    threshold = None
    if false_positive_rate is not None:
        false_positive_rate = float(false_positive_rate)
        threshold = torch.tensor(probes.compute_threshold(layer, false_positive_rate), dtype=torch.float64).sigmoid()
    metadata = {
        **build_probe_metadata(replace(run, model=_remove_private_fields(run.model))),
        "file_type": FILE_TYPE,
        "layers": [layer],
        "best_layer": layer,
        "layer_count": run.model.layers,
        "hidden_size": run.model.width,
        "is_positive_class_guessed": run.is_positive_class_guessed and not has_positive,
        "false_positive_rate": false_positive_rate,
        "threshold": None if threshold is None else threshold.item(),
    }
    encoded_metadata = {key: json.dumps(value) for key, value in metadata.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_with_checksum(serialize_probes(layer_probes), encoded_metadata))
    if names := _list_prompt_settings(run.spec):
        logger.info(f"{path} contains the run's {' and '.join(names)}, which prediction requires.")


def load_exported_probe(path: Path) -> ExportedProbe:
    """Load the file at `path`. Raise `ProbingError` if it is corrupted or is not an exported probe."""
    stored = read_stored_probe(path)
    with translate_probe_file_errors(path):
        metadata = stored.metadata
        sizes = {"name": metadata["model"], "layers": metadata["layer_count"], "width": metadata["hidden_size"]}
        return ExportedProbe(
            model=TypeAdapter(ModelInfo).validate_python({**metadata, **sizes}),
            spec=stored.parse_spec(),
            probes=parse_probes(metadata, stored.arrays),
            best_layer=metadata["best_layer"],
            is_positive_class_guessed=metadata["is_positive_class_guessed"],
            false_positive_rate=metadata["false_positive_rate"],
            metadata=metadata,
        )


def _check_output_path(path: Path) -> None:
    if path.suffix != ".safetensors":
        raise ProbingError(f"The path {path} must end with .safetensors.")
    check_writable(path.parent, "Choose another path.")
    if path.exists():
        try:
            read_stored_probe(path)
        except ProbingError as error:
            raise ProbingError(f"{path} exists and is not an exported probe. Choose another path.") from error


def _remove_private_fields(model: ModelInfo) -> ModelInfo:
    """Return `model` without local paths, and without the hash of the activations that `fit_probes` records."""
    fingerprint = model.fingerprint_parts
    if fingerprint is not None:  # Some configs record the directory of a submodel, which the weight hash covers.
        entries = {key: value for key, value in fingerprint.config.items() if not re.search(r"[/\\]", value)}
        fingerprint = replace(fingerprint, config=entries)
    return replace(
        model,
        name=_get_hub_id(model.name, model.revision),
        revision=None if model.fingerprint is None else model.revision,
        adapter=_get_hub_id(model.adapter, model.adapter_revision),
        fingerprint_parts=fingerprint,
    )


def _get_hub_id(name: str | None, revision: str | None) -> str | None:
    """Return `name` if it is known to be a Hub repository ID. A relative path can have the same form."""
    if not name or revision is not None:
        return name if re.fullmatch("[0-9a-f]{40}", revision or "") else None  # A directory's hash is shorter.
    try:  # The model was passed as an object, so its revision is unknown.
        return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else None
    except HFValidationError:
        return None


def _list_prompt_settings(spec: ExtractionSpec) -> list[str]:
    """Return the names of the settings in `spec` whose values are text that the user wrote."""
    is_set = {
        "dataset.template": not is_identity_template(spec.template),
        "model.system_prompt": spec.system_prompt,
        "model.chat_template_kwargs": spec.chat_template_kwargs,
    }
    return [name for name, value in is_set.items() if value]
