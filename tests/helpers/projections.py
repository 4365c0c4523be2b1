"""An independent reference for the sites that are inputs of output projections."""

import torch

from probing.models.projections import find_projections
from probing.models.wrapper import ModelWrapper


@torch.no_grad()
def compute_projection_error(model, site, activations, input_ids):
    """Return the relative error with which `activations` [layers, rows, features] reproduce the projections' outputs.

    Each head's slice is multiplied by its own rows of the weight, and the products are summed. The expected outputs
    come from one unoptimized forward pass per row of `input_ids`, at the last token.
    """
    projections, outputs = find_projections(ModelWrapper(model), site), []
    assert len(activations) == len(projections)

    def record_output(module, args, output):
        outputs.append(output.flatten(0, -2)[len(ids) - 1].clone())

    handles = [projection.module.register_forward_hook(record_output) for projection in projections.values()]
    for ids in input_ids:
        forward = model.encoder if model.config.is_encoder_decoder else model
        forward(input_ids=torch.tensor([list(ids)], device=model.device), use_cache=False)
    for handle in handles:
        handle.remove()
    expected = torch.stack(outputs).unflatten(0, (len(input_ids), -1)).transpose(0, 1).cpu()

    errors = []
    for (module, _, shape), layer_activations, layer_expected in zip(projections.values(), activations, expected):
        weight = (module.weight.T if isinstance(module, torch.nn.Linear) else module.weight).cpu()
        slices = [slice(head * shape.head_size, (head + 1) * shape.head_size) for head in range(shape.head_count)]
        actual = sum(layer_activations[:, features] @ weight[features] for features in slices)
        actual += 0 if module.bias is None else module.bias.cpu()
        assert not layer_activations[:, len(weight) :].any()
        errors.append(
            ((actual - layer_expected).norm(dim=-1) / layer_expected.norm(dim=-1).clamp_min(1e-30)).max().item()
        )
    return max(errors)
