"""The settings that determine which activation is extracted for an example."""

from dataclasses import dataclass, field
from typing import Any, Self

from probing.config.schema import Config, as_list, is_token_pooled
from probing.data.examples import Examples
from probing.data.parsing.conversations import CONVERSATION_VERSION
from probing.data.parsing.texts import CONVERSATION_COLUMNS, WORD_COLUMNS


@dataclass(frozen=True)
class GenerationSpec:
    """The settings that determine the response to a prompt. The field names are part of the stored format."""

    max_new_tokens: int
    stop: list[str]
    temperature: float = 0.0  # 0 selects the most probable token.
    sample_count: int = 1
    seed: int = 0

    @classmethod
    def from_config(cls, config: Config, has_chat_template: bool) -> Self:
        generation = config.generation
        # A base model rarely generates an end-of-sequence token, and a few-shot answer ends with its line.
        default_stop = [] if has_chat_template else ["\n"]
        stop = default_stop if generation.stop is None else generation.stop
        if generation.name == "greedy":
            return cls(generation.max_new_tokens, stop)
        return cls(generation.max_new_tokens, stop, generation.temperature, generation.sample_count, config.seed)


@dataclass(frozen=True)
class ExtractionSpec:
    """Extraction settings, stored with the probes so that new texts are processed like the training examples.

    The field names are part of the stored format.
    """

    template: str
    text_column: str  # A column name that `template` may use as a synonym of {text}.
    strip: bool  # True if leading and trailing whitespace is removed from each field.
    special_tokens: str  # How a special token's string in an example is tokenized: "auto", "keep" or "text".
    chat_template: bool
    chat_date: str
    site: str
    position: str
    max_tokens: int | None
    span: list[str] = field(default_factory=list)  # The columns that define each example's span.
    system_prompt: str | None = None
    by_word: bool = False  # True if each word of a sentence is an example.
    conversations: bool = False  # True if the training examples were lists of chat messages.
    chat_template_kwargs: dict[str, Any] | None = None
    # Format 2 lacks these two fields, and their defaults reproduce release 0.2.0.
    tools: str | None = None  # The column of tool schemas.
    conversation_version: int = 1  # See `CONVERSATION_VERSION`.
    word_spacing: str = "spaces"  # "surface" if the training sentences had the spacing that their source records.
    skips_boundary_tokens: bool = False  # True if the first token of a part is never a bare word-boundary token.
    pools_attention_sink: bool = False  # True if a mean includes a decoder's first token, as in formats 1 and 2.
    # False in formats 1 and 2, where escaping a special token could insert a space after the template's special token.
    escapes_in_context: bool = False
    generation: GenerationSpec | None = None  # None if no response is generated, as in formats 1 and 2.

    @property
    def is_token_pooled(self) -> bool:
        """Return True if the probe receives each token that `position` selects, instead of their mean."""
        return is_token_pooled(self.position)

    @property
    def has_sequence_score(self) -> bool:
        """Return True if the probe pools tokens into one score per prompt. A word-level probe has one per word."""
        return self.is_token_pooled and not self.by_word

    @property
    def text_columns(self) -> list[str]:
        """Return the names of the columns that may hold the text of new examples, in order of precedence."""
        default_columns = WORD_COLUMNS if self.by_word else CONVERSATION_COLUMNS if self.conversations else ()
        return list(dict.fromkeys([*[self.text_column] * (self.text_column != "text"), *default_columns, "text"]))

    @classmethod
    def from_config(cls, config: Config, examples: Examples, strip: bool) -> Self:
        has_chat_template = config.model.chat_template or examples.conversations is not None
        return cls(
            template=config.dataset.template,
            text_column=config.dataset.text,
            strip=strip,
            special_tokens=config.dataset.special_tokens,
            chat_template=has_chat_template,
            chat_date=config.model.chat_date,
            escapes_in_context=True,
            site=config.site,
            position=config.position,
            max_tokens=config.max_tokens,
            span=as_list(config.dataset.span),
            system_prompt=config.model.system_prompt,
            by_word=examples.by_word,
            word_spacing=examples.word_spacing,
            skips_boundary_tokens=True,
            conversations=examples.conversations is not None,
            chat_template_kwargs=config.model.chat_template_kwargs,
            tools=config.dataset.tools,
            conversation_version=CONVERSATION_VERSION,
            generation=GenerationSpec.from_config(config, has_chat_template) if config.generates_responses else None,
        )
