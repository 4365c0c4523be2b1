"""Answer tokens and activations for the prompts that `dataset.question` renders."""

from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.data.question import get_answer_words
from probing.extraction.extractor import ActivationExtractor
from probing.extraction.storage.activations import Activations
from probing.interventions.effects import INTERVENTION_POSITIONS
from probing.models.lm_head import get_answer_token_ids


def get_class_token_ids(extractor: ActivationExtractor, data: PreparedData, config: Config) -> list[list[int]]:
    """Return, for each class, the token IDs of its answer's surface forms."""
    return get_answer_token_ids(extractor.loader.tokenizer, get_answer_words(data.rows, config.dataset))


def extract_question_activations(
    extractor: ActivationExtractor, data: PreparedData, config: Config
) -> list[Activations]:
    """Render all rows with `dataset.question`, and extract their activations at each of `INTERVENTION_POSITIONS`."""
    question_extractor = extractor.with_question_template(str(config.dataset.question))
    examples = data.rows.with_noise(config.noise, config.seed)
    return question_extractor.extract_at_positions(examples, INTERVENTION_POSITIONS)
