"""Checks that format 1 probes match a model, and that its activations are still extracted as in release 0.1.0."""

import torch
from accelerate.utils import align_module_device
from torch import nn

from probing.data.examples import Examples
from probing.data.prompts import get_field_names, render_prompts
from probing.models.loading.loader import ModelLoader
from probing.models.model_info import ModelInfo
from probing.models.sites import find_hook_points
from probing.models.wrapper import ModelWrapper
from probing.runtime.files import hash_bytes
from probing.tokenization.chat import CONTENT_PLACEHOLDER, render_user_messages
from probing.tokenization.spec import ExtractionSpec


def describe_model_difference(loader: ModelLoader, wrapper: ModelWrapper, trained_on: ModelInfo) -> str | None:
    """Describe how the loaded model differs from the `trained_on` model, or return None if they match."""
    if loader.preloaded_model and loader.precision.setting != trained_on.precision_setting:
        return f"its precision: it is loaded in {loader.precision.setting}, not {trained_on.precision}"
    differs = compute_sampled_fingerprint(wrapper) != trained_on.fingerprint
    if trained_on.precision in ("int8", "nf4") and trained_on.revision and loader.revision:
        differs |= loader.revision != trained_on.revision  # The fingerprint omits quantized weights.
    return "its weights" if differs else None


def compute_sampled_fingerprint(wrapper: ModelWrapper) -> str:
    """Hash a strided sample of each unquantized parameter of the embedding and the blocks, as release 0.1.0 did."""
    samples = []
    for module in nn.ModuleList([wrapper.backbone.get_input_embeddings(), wrapper.blocks]).modules():
        with align_module_device(module):
            for weight in module.parameters(recurse=False):
                if weight.is_floating_point():
                    flat = weight.detach().flatten()
                    samples.append(flat[:: len(flat) // 256 | 1].bfloat16().cpu())
    return hash_bytes(torch.cat(samples).view(torch.uint8).numpy().tobytes())


def find_changed_extraction(
    loader: ModelLoader, wrapper: ModelWrapper, spec: ExtractionSpec, examples: Examples | None, layer: int
) -> str | None:
    """Describe the setting for which release 0.1.0 extracted different activations, or return None if there is none."""
    if find_hook_points(wrapper, spec.site, [layer])[0].subtrahend:
        return f"site={spec.site} in this model"
    field_is_text = [name in ("text", spec.text_column) for name in get_field_names(spec.template)]
    extracted_is_text = {"text_last": field_is_text[-1:], "text_mean": field_is_text}.get(spec.position, [])
    if any(field_is_text) and not all(extracted_is_text):
        return f"position={spec.position} in a template with several fields"
    if extracted_is_text and examples and _has_whitespace_token(loader, spec, examples):
        return f"position={spec.position} where this tokenizer produces a whitespace-only token"
    if spec.chat_template:
        padded_prompt, plain_prompt = render_user_messages(
            loader.tokenizer, [f" {CONTENT_PLACEHOLDER} ", CONTENT_PLACEHOLDER], spec.chat_date
        )
        uses_date = render_user_messages(loader.tokenizer, [CONTENT_PLACEHOLDER], "2001-02-03") != [plain_prompt]
        strips_whitespace = padded_prompt == plain_prompt and f"{CONTENT_PLACEHOLDER} " in plain_prompt
        if uses_date or strips_whitespace:
            return "this model's chat template"
    return None


def _has_whitespace_token(loader: ModelLoader, spec: ExtractionSpec, examples: Examples) -> bool:
    """Return whether an extracted token contains only whitespace.

    RoBERTa's tokenizer gives such a token an empty offset range, so release 0.1.0 did not count it as part of the text.
    """
    for prompt in render_prompts(spec.template, examples.fields, None, spec.text_column):
        span = prompt.text_spans[-1]
        min_offset = span.end if spec.position == "text_last" else span.start + 1
        offsets = loader.tokenizer(prompt.string, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        if any(min_offset <= start == end <= span.end for start, end in offsets):
            return True
    return False
