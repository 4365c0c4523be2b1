"""A model's architecture and tokenizer with seeded random weights, as `transformers` initializes them."""

import copy

import torch
import transformers

from probing.models.loading.loader import ModelLoader, get_auto_class
from probing.models.wrapper import ModelWrapper
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_json
from probing.runtime.memory import get_free_bytes


class UntrainedModelLoader(ModelLoader):
    """A loader for the randomly initialized counterpart of a trained model.

    The untrained model has no adapter and is never quantized. Its dtype is the trained model's compute dtype.
    """

    def __init__(self, trained_loader: ModelLoader, seed: int) -> None:
        vars(self).update(vars(trained_loader))
        self.preloaded_model, self.adapter, self.seed, self.load_seconds = None, None, seed, 0.0

    @property
    def weights_key(self) -> list[str | None]:
        """A key for the random weights, which depend on the seed, the device type and the library versions."""
        initialization_key = [self.seed, self.device.type, torch.__version__, transformers.__version__]
        return [
            "untrained",
            hash_json([self.config.to_json_string(use_diff=False), *initialization_key]),
            str(self.precision.dtype),
        ]

    def needs_weight_hash(self) -> bool:
        """Return False, because a run does not store the fingerprint of its untrained baseline."""
        return False

    def _load_weights(self, device: torch.device, site: str) -> tuple[ModelWrapper, set[str]]:
        config, dtype = copy.deepcopy(self.config), self.precision.dtype
        vars(config).pop("quantization_config", None)
        required_bytes, free_bytes = self.meta_model.num_parameters() * dtype.itemsize, get_free_bytes(device)
        if required_bytes > free_bytes:
            raise ProbingError(
                f"baselines.untrained requires {required_bytes / 1e9:.1f} GB on one device for its random weights, but "
                f"{free_bytes / 1e9:.1f} GB is free. Set baselines.untrained=false, or use precision=bf16 or fp16."
            )
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.device(device if gpus else "cpu"):
            torch.default_generator.manual_seed(self.seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(self.seed)
            model = get_auto_class(config).from_config(
                config, dtype=dtype, trust_remote_code=self.options.trust_remote_code
            )
        return ModelWrapper(model.to(device).eval()), set()
