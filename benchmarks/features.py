"""One timed call of each feature, through the command line and through Python, on a small and a large dataset."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd

import probing
from benchmarks.timing import PYTHIA, SMOLLM, load_preset, print_header, print_row, run_command, time_call

ROW_COUNTS = 300, 6000  # The sizes of the samples of CommonClaim.

Cases = Iterator[tuple[str, Callable[[], object]]]  # Pairs of a title and a function to time.


def run_benchmark(repeat_count: int) -> None:
    probing.extract(PYTHIA, ["load the model"])
    for interface, iter_cases in (
        ("Commands, including startup", _iter_command_cases),
        ("Python, with the model loaded", _iter_python_cases),
    ):
        durations: dict[str, list[float]] = {}
        for row_count in ROW_COUNTS:
            with tempfile.TemporaryDirectory() as directory:
                for title, function in iter_cases(_load_table(row_count), Path(directory)):
                    durations.setdefault(title, []).append(time_call(function)[0])
        columns = [f"{row_count:,} rows (s)" for row_count in ROW_COUNTS]
        print_header(f"{interface}: Pythia-70M on CommonClaim", "", *columns)
        for title, seconds in durations.items():
            print_row(title, *seconds)
    _time_precisions()


def _load_table(row_count: int) -> pd.DataFrame:
    examples = load_preset("commonclaim", row_count)[0]
    table = pd.DataFrame({"text": examples.texts, "label": examples.targets})
    return table.assign(length=table.text.str.len(), words=table.text.str.split())


def _iter_command_cases(table: pd.DataFrame, directory: Path) -> Cases:
    def make_job(output_name: str, *overrides: str) -> Callable[[], None]:
        output_key = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
        paths = f"dataset.path={directory}/rows.csv", f"cache_dir={directory}/cache"
        return partial(
            run_command, "train", "model=pythia70m", *paths, f"{output_key}={directory}/{output_name}", *overrides
        )

    table.to_csv(directory / "rows.csv")
    table.assign(text="It is said: " + table.text).to_csv(directory / "new.csv")
    yield "train, empty cache", make_job("first")
    yield "train, warm cache", make_job("second")
    yield "... with split=kfold", make_job("kfold", "split=kfold")
    yield "... with task=regression", make_job("regression", "task=regression", "dataset.label=length")
    yield "... with probe.mdl", make_job("mdl", "probe.mdl=true")
    yield "... with probe.kind=mean_difference", make_job("mean_difference", "probe.kind=mean_difference")
    yield "... with baselines.untrained", make_job("untrained", "baselines.untrained=true")
    yield "... as a sweep of 4 seeds", make_job("seeds", "-m", "seed=0,1,2,3")
    grid = "position=-2,text_mean", "site=block_output,mlp_output"
    yield "a sweep of 2 positions by 2 sites", make_job("scan", "-m", *grid)
    yield "probing-report on a run", partial(run_command, "report", directory / "first")
    yield "probing-report on that sweep", partial(run_command, "report", directory / "scan")
    apply_probes = partial(run_command, "apply", directory / "first", directory / "new.csv")
    yield "probing-apply on new labelled rows", apply_probes
    yield "probing-apply --tokens", partial(apply_probes, "--tokens")


def _iter_python_cases(table: pd.DataFrame, directory: Path) -> Cases:
    cache_option, new_texts = {"cache_dir": directory / "cache"}, "It is said: " + table.text
    probe = partial(probing.probe, PYTHIA, table.text, **cache_option)
    yield "extract", partial(probing.extract, PYTHIA, table.text, **cache_option)
    yield "probe, warm cache", partial(probe, table.label)
    yield "... with split=kfold", partial(probe, table.label, split="kfold")
    yield "... with task=regression", partial(probe, table.length, task="regression")
    yield "... on 5 classes", partial(probe, pd.qcut(table.length, 5, labels=False))
    yield "... with mdl", partial(probe, table.label, mdl=True)
    yield "... with kind=mean_difference", partial(probe, table.label, kind="mean_difference")
    scan = partial(probing.scan, PYTHIA, table.text, table.label, **cache_option)
    grid = {"position": [-2, "text_mean"], "site": ["block_output", "mlp_output"]}
    yield "scan of 2 positions by 2 sites", partial(scan, **grid)
    word_labels = [[min(len(word), 6) for word in words] for words in table.words]
    yield "probe, word labels", partial(probing.probe, PYTHIA, table.words, word_labels, **cache_option)
    result = probe(table.label)
    yield "save", partial(result.save, directory / "saved")
    yield "load", partial(probing.load, directory / "saved")
    yield "evaluate", partial(result.evaluate, new_texts, table.label)
    yield "predict", partial(result.predict, new_texts)
    yield "score_tokens", partial(result.score_tokens, new_texts)


def _time_precisions() -> None:
    print_header("Extracting 100 rows of Cities from SmolLM2-135M", "Precision", "Seconds")
    prompts = load_preset("cities")[1][:100]
    for precision in ("fp32", "bf16", "fp16", "int8", "nf4"):
        with tempfile.TemporaryDirectory() as cache_directory:
            extract = partial(probing.extract, SMOLLM, cache_dir=cache_directory, precision=precision)
            extract(["load the model"])
            print_row(precision, time_call(partial(extract, prompts))[0])
