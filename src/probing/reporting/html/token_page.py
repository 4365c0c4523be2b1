"""The page that colors each token by the probe's prediction at that token."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from probing.analysis.token_scores import TokenScores
from probing.config.schema import ModelConfig
from probing.reporting.html.rendering import render_page
from probing.reporting.text.class_names import get_class_names
from probing.runs.exported import ProbeSource
from probing.runs.record import Run


class _Segment(NamedTuple):
    """A substring of a prompt that is displayed in one color."""

    text: str
    token_index: int | None  # None for text between tokens, and for text that was truncated.
    is_user_text: bool = True  # False for special tokens and for the text of the template.
    is_probed: bool = False  # True if the run's position selects any of the segment's tokens.


def render_token_page(
    source: ProbeSource,
    scores: TokenScores,
    initial_layer: int,
    other_model: ModelConfig | None = None,
    report_url: str | None = None,
) -> bytes:
    """Render the page, with `initial_layer` selected.

    Args:
        source: The run or exported probe that computed `scores`.
        scores: The logits of every token.
        initial_layer: One of `scores.layers`.
        other_model: The scored model, if it is not that of `source`.
        report_url: The URL of the run's page, if it has one.
    """
    tokens, prompts = _decode_logits(scores, scores.logits), _split_prompts(scores)
    model_name = training_model_name = source.model.name or "an unnamed model"
    classes, targets, subject = [str(name) for name in scores.decoder.classes], tokens["values"], ""
    if isinstance(source, Run):
        model_name, training_model_name = str(source.config.model.id), _format_model_name(source.config.model)
        classes, targets, subject = get_class_names(source), source.predictions["label"], f" on {source.dataset.name}"
    if other_model:
        model_name = _format_model_name(other_model)
    page = render_page(
        "tokens.html",
        title=f"Token scores: {model_name}{subject}",
        source=source,
        model_name=model_name,
        training_model_name=training_model_name if other_model else None,
        report_url=report_url,
        layers=scores.layers,
        initial_layer=initial_layer,
        prompts=prompts,
        has_probed_tokens=bool(scores.probed_indices),
        data={
            "classes": classes,
            "valueRange": (0, 1) if classes else np.quantile(targets, [0.025, 0.975]),
            "tokens": tokens,
            "sequences": None if scores.sequence_logits is None else _decode_logits(scores, scores.sequence_logits),
            "contributions": None if scores.contributions is None else scores.contributions.double().numpy().round(4),
        },
    )
    return page.encode()


def _decode_logits(scores: TokenScores, logits: Tensor) -> dict[str, np.ndarray]:
    """Convert `logits` [layers, items, outputs] to displayed values, and to class indices for multi-class probes."""
    decoder = scores.decoder
    if not decoder.classes:
        return {"values": decoder.decode_logits(logits)}
    probabilities = np.array([decoder.to_table(layer_logits)["probability"] for layer_logits in logits], float)
    class_indices = {"classIndices": decoder.decode_logits(logits)} if len(decoder.classes) > 2 else {}
    return {"values": probabilities.round(3), **class_indices}


def _format_model_name(model: ModelConfig) -> str:
    """Format the settings that select the weights. `model.id` alone can be equal for two checkpoints."""
    details = [
        f"{key}={value}" for key in ("revision", "adapter", "adapter_revision") if (value := getattr(model, key))
    ]
    return model.name + (f" ({', '.join(details)})" if details else "")


def _split_prompts(scores: TokenScores) -> list[list[_Segment]]:
    """Split each complete prompt into segments. A character that spans several tokens is assigned to the last."""
    prompts = []
    for row, tokens in groupby(enumerate(scores.tokens), lambda item: item[1].row):
        prompt, segments, offset = scores.prompts[row], list[_Segment](), 0
        for index, token in tokens:
            is_probed = index in scores.probed_indices
            if token.prompt_start == token.prompt_end:
                segments.append(_Segment(token.token, index, is_user_text=False, is_probed=is_probed))
            elif token.prompt_end <= offset:
                segments[-1] = segments[-1]._replace(token_index=index, is_probed=is_probed or segments[-1].is_probed)
            else:
                segments.append(_Segment(prompt[offset : token.prompt_start], None))
                text = prompt[max(offset, token.prompt_start) : token.prompt_end]
                segments.append(_Segment(text, index, is_user_text=bool(token.part), is_probed=is_probed))
                offset = token.prompt_end
        prompts.append([segment for segment in (*segments, _Segment(prompt[offset:], None)) if segment.text])
    return prompts
