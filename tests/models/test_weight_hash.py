"""The weight hash, and the checksum that avoids copying GPU weights to the host again."""

import pytest
import torch
import xxhash

from probing.models import weight_hash
from probing.models.weight_hash import compute_checksum, get_weights_info, start_hashing
from probing.models.wrapper import ModelWrapper
from tests.helpers import tiny_models


@pytest.mark.parametrize("in_background", [False, True])
def test_weight_hash_is_xxh3_of_all_bytes_in_order(in_background, device, monkeypatch):
    monkeypatch.setattr(weight_hash, "_COPY_BYTES", 1000)
    model = tiny_models.build_model(seed=in_background)
    expected = xxhash.xxh3_128_hexdigest(b"".join(w.numpy().tobytes() for w in model.model.state_dict().values()))
    wrapper = ModelWrapper(model.to(device))
    if in_background:
        start_hashing(wrapper)
    assert get_weights_info(wrapper).hash == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checksum_detects_structured_edits(dtype, device):
    weight = torch.randn(300, 128, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    negated_column, one_bit = weight.clone(), weight.clone()
    negated_column[:, 3] *= -1
    one_bit.view(torch.uint8)[-1, -2] ^= 1
    variants = weight, negated_column, one_bit, -weight, weight.flip(0), weight.roll(64, 0), weight[:, :-1], weight * 0
    assert len({compute_checksum([variant]) for variant in variants}) == len(variants)
    assert compute_checksum([weight.clone()]) == compute_checksum([weight])


@pytest.mark.gpu
def test_gpu_weights_are_copied_again_only_after_edit(monkeypatch):
    model, copied, iter_chunks = tiny_models.build_model().cuda(), [], weight_hash._iter_host_chunks
    before = get_weights_info(ModelWrapper(model)).hash
    monkeypatch.setattr(weight_hash, "_iter_host_chunks", lambda tensor: copied.append(tensor) or iter_chunks(tensor))
    assert get_weights_info(ModelWrapper(model)).hash == before and not copied
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] += 1e-6
    assert get_weights_info(ModelWrapper(model)).hash != before
