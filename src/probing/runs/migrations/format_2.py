"""The in-memory migration of runs from format 2, which release 0.2.0 wrote, to format 3."""

from probing.runs.stored import StoredRun


def migrate_format_2(stored: StoredRun) -> None:
    """Update `stored` in place. A field that format 2 lacks gets the value that reproduces release 0.2.0.

    Format 1 runs pass through this step too. `StoredRun.parse_spec` supplies the missing extraction settings.
    """
    results = stored.results
    results["original_format_version"] = results["format_version"]
    if settling_point := results["points"].get("settling_point"):
        last_rate = results["layers"][-1]["variation_rate"]
        tolerance = results["config"]["points"]["converge"] - 1e-9
        settling_point["censored"] = last_rate is not None and abs(last_rate - 1) >= tolerance
    if stored.metadata.get("by_word"):
        results["config"]["dataset"]["word_spacing"] = "spaces"
