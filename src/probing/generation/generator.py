"""The entry point of generation: it tokenizes prompts, looks up cached responses and generates the missing ones."""

# A finished run is recognized without importing Lightning.
__lazy_modules__ = ["probing.generation.module", "probing.runtime.trainer"]

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import transformers

from probing.data.examples import Examples
from probing.data.parsing.cells import format_origin
from probing.extraction.extractor import ActivationExtractor
from probing.generation.cache import ResponseCache
from probing.generation.module import GenerationModule
from probing.generation.sequences import DecodingRules, GenerationRequest
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.runtime.files import check_writable, hash_json
from probing.runtime.trainer import create_trainer

logger = get_logger(__name__)

_CACHE_VERSION = 1  # increment this whenever a code change alters the response to the same request


def generate_responses[Rows: Examples](extractor: ActivationExtractor, examples: Rows) -> Rows:
    """Return `examples` with `responses`. Each row is repeated once per sample, with its samples adjacent.

    Args:
        extractor: The model, its prompt settings, the generation settings in `spec.generation`, and the cache.
        examples: The prompts.
    """
    loader, spec = extractor.loader, extractor.spec.generation
    assert spec is not None
    check_prompts(extractor, examples)
    prompts = extractor.tokenize_examples(examples)
    requests = [GenerationRequest(tuple(prompt.ids), index) for prompt in prompts for index in range(spec.sample_count)]
    rows = examples.select_rows(np.arange(len(examples)).repeat(spec.sample_count))
    origins = dict(zip(requests, map(format_origin, rows.fields.index)))

    rules = DecodingRules(spec, loader.tokenizer, loader.eos_token_ids)
    cache = ResponseCache(_get_cache_directory(extractor, rules), {request.key for request in origins})
    if missing_count := len(origins) - len(cache.responses):
        if cache.directory:
            check_writable(cache.directory, "Set cache_dir or PROBING_CACHE_DIR to a writable directory.")
        logger.info(f"Generating {missing_count:,} of {len(origins):,} distinct responses on {loader.device.type}")
        module = GenerationModule(loader, origins, rules, cache, extractor.token_budget)
        with create_trainer(loader.device) as trainer:
            trainer.predict(module, return_predictions=False)
    return replace(rows, responses=np.array([cache.responses[request.key] for request in requests], object))


def check_prompts(extractor: ActivationExtractor, examples: Examples) -> None:
    """Raise `ProbingError` if the model cannot respond to every example. No weights are loaded."""
    loader = extractor.loader
    wrapper = loader.preloaded_model
    if loader.is_encoder or (wrapper and wrapper.model.get_output_embeddings() is None):
        raise ProbingError(
            f"generation requires a causal language model with an LM head, which {loader.name or 'this model'} is "
            "not. Use a decoder, as AutoModelForCausalLM loads it."
        )
    if examples.by_word:
        raise ProbingError("generation requires one label per prompt, but the data has one per word. Omit generation.")
    conversations = () if examples.conversations is None else examples.conversations
    for origin, conversation in zip(examples.fields.index, conversations):
        if conversation.messages[-1].role == "assistant":
            raise ProbingError(
                f"{format_origin(origin)}: the conversation ends with an assistant message, so there is nothing to "
                "respond to. Remove that message, or probe it with generation=none position=assistant_last."
            )
    extractor.build_items(examples, "last")  # Raises for a prompt without tokens.


def _get_cache_directory(extractor: ActivationExtractor, rules: DecodingRules) -> Path | None:
    """Return the directory for this model and these rules. Each response's key covers its prompt and sample index."""
    if extractor.cache_dir is None:
        return None
    loader, settings = extractor.loader, asdict(rules.spec)
    del settings["sample_count"]  # A run with more samples reuses those of a run with fewer.
    model_key = [transformers.__version__, *loader.weights_key, loader.tokenizer_hash, rules.eos_token_ids]
    return extractor.cache_dir / "responses" / hash_json([_CACHE_VERSION, *model_key, settings])
