"""The loss of edited passes, computed from the LM head's inputs without holding all logits at once."""

from collections.abc import Sequence

import torch
from more_itertools import constrained_batches
from torch import Tensor, nn
from torch.nn import functional

from probing.extraction.execution.kernels import FastKernels
from probing.interventions.erasure.forward import ScoredPrompt
from probing.models.wrapper import ModelWrapper
from probing.runtime.devices import move_to_device

_TOKENS_PER_CHUNK = 256  # The logits of a whole batch would take gigabytes with a large vocabulary.
# The number of logits in one slice of the vocabulary. A slice should fit a CPU's cache, and amortize a GPU's launches.
_CPU_SLICE_SIZE, _GPU_SLICE_SIZE = 2**19, 2**25


class FullLMHead:
    """An LM head for the whole vocabulary. Construct and call it inside `wrapper.use_eval_mode()`."""

    def __init__(self, wrapper: ModelWrapper) -> None:
        self._wrapper, module = wrapper, wrapper.get_lm_head_input().module
        self._linear: nn.Linear | None = None  # None if the model soft-caps or scales the head's output, for example.
        if type(module) is nn.Linear and not wrapper.has_user_code():
            inputs = torch.linspace(-50, 50, module.in_features)[None].to(wrapper.device, wrapper.backbone.dtype)
            expected = wrapper.compute_logits(inputs)
            is_plain = type(module.weight) is nn.Parameter and not module.weight.is_meta
            if is_plain and torch.equal(module(inputs[None])[0].to(expected), expected):
                self._linear = module

    def compute_logits(self, head_inputs: Tensor) -> Tensor:
        """Map `head_inputs` [tokens, features] to float32 logits [tokens, vocabulary]."""
        with FastKernels(None):
            return (self._linear or self._wrapper.compute_logits)(head_inputs).float()

    def compute_cross_entropy(self, head_inputs: Tensor, target_ids: Tensor) -> Tensor:
        """Return the cross-entropy [tokens]. A linear head computes one slice of the vocabulary at a time."""
        if self._linear is None:
            chunks = zip(
                map(self.compute_logits, head_inputs.split(_TOKENS_PER_CHUNK)), target_ids.split(_TOKENS_PER_CHUNK)
            )
            return torch.cat(
                [functional.cross_entropy(logits, ids.to(logits.device), reduction="none") for logits, ids in chunks]
            )
        if self._wrapper.stream:
            self._wrapper.stream.load_weights(self._linear)
        weight, bias = self._linear.weight, self._linear.bias
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        head_inputs, target_ids = head_inputs.to(weight), move_to_device(target_ids, weight.device)
        width = max(256, (_CPU_SLICE_SIZE if weight.is_cpu else _GPU_SLICE_SIZE) // len(head_inputs))
        with FastKernels(None):
            normalizers = [
                functional.linear(head_inputs, *pair).float().logsumexp(1)
                for pair in zip(weight.split(width), bias.split(width))
            ]
        # The target's logit is rounded to the model's dtype, as it is in the normalizer.
        target_logits = ((head_inputs.float() * weight[target_ids]).sum(1) + bias[target_ids]).to(weight.dtype)
        return torch.stack(normalizers).logsumexp(0) - target_logits


def compute_losses(head: FullLMHead, prompts: Sequence[ScoredPrompt], head_inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the loss of each prompt's passes, [passes], summed over the scored tokens.

    Args:
        head: Computes the logits.
        prompts: The prompts, whose `target_ids` select the cross-entropy or the KL divergence.
        head_inputs: For each prompt, [passes, scored tokens, features]. The first pass is the unedited one.
    """
    losses: dict[int, Tensor] = {}
    if indices := [index for index, prompt in enumerate(prompts) if prompt.target_ids is not None]:
        inputs = torch.cat([head_inputs[index].flatten(0, 1) for index in indices])
        targets = torch.cat(
            [torch.tensor(prompts[index].target_ids).repeat(len(head_inputs[index])) for index in indices]
        )
        token_losses = head.compute_cross_entropy(inputs, targets)
        shapes = [head_inputs[index].shape[:2] for index in indices]
        for index, shape, values in zip(indices, shapes, token_losses.split([shape.numel() for shape in shapes])):
            losses[index] = values.view(shape).sum(1)

    indices = [index for index, prompt in enumerate(prompts) if prompt.target_ids is None]
    for chunk_indices in constrained_batches(
        indices, _TOKENS_PER_CHUNK, get_len=lambda index: len(head_inputs[index]), strict=False
    ):
        logits = head.compute_logits(torch.cat([head_inputs[index][:, 0] for index in chunk_indices]))
        prompt_logits = logits.split([len(head_inputs[index]) for index in chunk_indices])
        losses.update(zip(chunk_indices, map(_compute_kl_divergence, prompt_logits)))
    return [losses[index] for index in range(len(prompts))]


def _compute_kl_divergence(logits: Tensor) -> Tensor:
    """Return KL(first row || row) for each row of `logits` [passes, vocabulary]."""
    log_probabilities = logits.log_softmax(1)
    reference = log_probabilities[0].clone()
    return -log_probabilities.sub_(reference).mul_(reference.exp()).sum(1).clamp_max(0)
