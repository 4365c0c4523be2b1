"""Tests of the columns of TensorBoard's HParams table."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import probing
from tests.helpers.synthetic import make_planted_activations


def test_runs_with_different_metrics_define_the_same_columns():
    """TensorBoard applies the column definitions of any one run to all runs."""
    activations, labels = make_planted_activations(100)
    results = {
        "classification": probing.fit_probes(activations, labels, C=1),
        "regression": probing.fit_probes(activations, activations[-1, :, 0].numpy(), task="regression", C=1),
    }
    experiments = []
    for name, result in results.items():
        events = EventAccumulator(str(result.save(name) / "tensorboard")).Reload()
        content = events.PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG]
        experiments.append(metadata.parse_experiment_plugin_data(content))
        assert abs(events.Scalars("result/peak")[0].value - result._run.peak.value) < 1e-6
    assert experiments[0] == experiments[1]


def test_default_columns_start_with_results_and_are_defined_without_a_depth():
    """TensorBoard shows five hyperparameters and five metrics, and its plots omit a run that lacks one of them."""
    result = probing.fit_probes(*make_planted_activations(100, shifts=[0, 0]), C=1)
    assert result.points.concept_depth is None
    events = EventAccumulator(str(result.save("run") / "tensorboard")).Reload()
    contents = events.PluginTagToContent("hparams")
    experiment = metadata.parse_experiment_plugin_data(contents[metadata.EXPERIMENT_TAG])
    values = metadata.parse_session_start_info_plugin_data(contents[metadata.SESSION_START_INFO_TAG]).hparams
    depth_name, peak_name, *setting_names = sorted(info.name for info in experiment.hparam_infos)[:5]
    assert (values[depth_name].number_value, values[peak_name].number_value) == (-1, result._run.peak.value)
    assert setting_names == ["dataset.name", "metric", "model.id"] and set(setting_names) <= set(values)
    assert {info.name.tag for info in experiment.metric_infos[:5]} <= set(events.Tags()["scalars"])
    assert "result/concept_depth" not in events.Tags()["scalars"]
