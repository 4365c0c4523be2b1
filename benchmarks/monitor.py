"""The overhead of `Result.monitor` during generation, and the agreement of its pooled scores with `predict`."""

import logging
import sys
from contextlib import nullcontext
from functools import partial
from itertools import cycle, permutations

import torch
import transformers

import probing
from benchmarks.timing import SMOLLM, load_preset, print_header, print_row, time_call

_NEW_TOKEN_COUNT = 16  # Short generations keep the two sides of a ratio close in time.
_UNREACHED_THRESHOLD = 1 - 1e-12  # The criteria run at every step, and every variant generates the same tokens.
_TOLERANCE = 1e-4


def run_benchmark(repeat_count: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left", pad_token="<|endoftext|>")
    examples = load_preset("geography", 200)[0]
    fit_probe = partial(probing.probe, model, examples.texts, examples.targets, examples.groups, layers=[14], C=0.01)
    last_token_result, pooled_result = fit_probe(), fit_probe(position="all", strip=False)
    logging.getLogger("probing.inference.runner").setLevel("ERROR")  # The generated texts exceed the training length.
    errors = []

    def time_generation(result: probing.Result | None, batch_size: int, token_count: int, use_cache: bool) -> float:
        """Return the seconds that `generate` takes on left-padded prompts, under the monitor of `result` if any."""
        prompts = (["The city of Oslo is in", "Lima is in"] * batch_size)[:batch_size]
        options = {"min_new_tokens": token_count, "max_new_tokens": token_count, "use_cache": use_cache}
        options.update(tokenizer(prompts, padding=True, return_tensors="pt"), pad_token_id=tokenizer.eos_token_id)
        with result.monitor(model) if result else nullcontext() as monitor:
            if result is pooled_result:
                options["stopping_criteria"] = monitor.make_stopping_criteria(_UNREACHED_THRESHOLD)
            seconds, output = time_call(partial(model.generate, **options))
        if result is pooled_result:
            expected = result.predict(tokenizer.batch_decode(output[:, :-1], skip_special_tokens=True))["probability"]
            errors.append((monitor.sequence_probabilities - torch.tensor(expected.to_numpy())).abs().max())
        return seconds

    time_generation(pooled_result, batch_size=2, token_count=6, use_cache=False)
    context = pooled_result.monitor(model)
    print(f"\nModel verification, once per `with` block: {time_call(context.__enter__)[0]:.2f} s")
    context.__exit__(None, None, None)
    columns = "Batch size", "Unmonitored (s)", "Last-token probe (ratio)", "Pooled with stopping criteria (ratio)"
    print_header(f"Generating {_NEW_TOKEN_COUNT} tokens", *columns)
    for batch_size in (1, 8):
        variants = None, last_token_result, pooled_result
        seconds = torch.empty(6 * repeat_count, len(variants))
        for repetition, order in zip(seconds, cycle(permutations(range(len(variants))))):
            for index in order:
                repetition[index] = time_generation(variants[index], batch_size, _NEW_TOKEN_COUNT, use_cache=True)
        ratios = (seconds[:, 1:] / seconds[:, :1]).quantile(0.5, dim=0)
        print_row(batch_size, seconds[:, 0].median().item(), *ratios.tolist())
    error = torch.stack(errors).max().item()
    print(f"\nLargest difference of sequence_probabilities from predict: {error:.1g}")
    if not error < _TOLERANCE:
        sys.exit(f"sequence_probabilities must match predict within {_TOLERANCE}.")
