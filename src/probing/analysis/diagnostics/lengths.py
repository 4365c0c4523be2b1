"""The finding for inputs that are far longer than the training rows of a token-pooled probe."""

from collections.abc import Iterator, Sequence

from probing.analysis.diagnostics.findings import Finding
from probing.probes.pooled import PooledProbe
from probing.probes.probe import Probe

_MAX_LENGTH_RATIO = 2  # Relative to the longest training row.


def check_input_lengths(probe: Probe, token_counts: Sequence[int], rows_name: str = "rows") -> Iterator[Finding]:
    """Yield a finding if `probe` is token-pooled and some of the new rows' `token_counts` are far above training's."""
    if not isinstance(probe, PooledProbe):
        return
    max_train_count = int(probe.max_token_count.max())
    long_counts = [count for count in token_counts if count > _MAX_LENGTH_RATIO * max_train_count]
    if long_counts:
        yield Finding(
            "longer_inputs",
            f"{len(long_counts):,} of {len(token_counts):,} {rows_name} have more than {_MAX_LENGTH_RATIO} times the "
            f"{max_train_count:,} tokens of the longest training row (up to {max(long_counts):,}). Pooling over more "
            "tokens shifts the scores, so recall and the false-positive rate may differ from the run's. Add training "
            "rows of this length.",
        )
