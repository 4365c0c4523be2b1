"""The display names of a run's classes."""

from probing.runs.record import RunSummary

# The meanings of labels 0 and 1 in the presets whose files have no class names. Stored labels remain 0 and 1.
_PRESET_CLASS_NAMES = {
    ("cities", "label"): ("false", "true"),
    ("counterfact", "label"): ("false", "true"),
    ("hateeval", "HS"): ("not hateful", "hateful"),
    ("sarcasm", "is_sarcastic"): ("not sarcastic", "sarcastic"),
    ("stsa", "label"): ("negative", "positive"),
}


def get_class_names(run: RunSummary) -> list[str]:
    """Return the name of each class of `run`, in order. The list is empty for regression."""
    dataset, labels = run.config.dataset, [str(label) for label in run.dataset.classes]
    names = _PRESET_CLASS_NAMES.get((str(dataset.name), str(dataset.label)))
    # A user's file may have the same name as a preset, but it has no URL.
    if names and dataset.url and sorted(labels) == ["0", "1"]:
        return [names[int(label)] for label in labels]
    return labels
