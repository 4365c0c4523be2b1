"""The main score as a function of the layer."""

from dataclasses import dataclass

from probing.analysis.bootstrap import BootstrapDistribution


@dataclass(frozen=True)
class Curve:
    """The bootstrap distribution of the main score at each probed layer."""

    scores: BootstrapDistribution  # [layers]
    peak: BootstrapDistribution  # The score at the layer selected on the training rows.
    chance: float
    layers: list[int]  # The probed layers.
    layer_count: int  # The number of layers in the model, including unprobed ones.

    @property
    def includes_last_layer(self) -> bool:
        return self.layers[-1] == self.layer_count - 1
