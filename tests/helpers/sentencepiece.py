"""A tiny tokenizer that prepends U+2581 to a string and has one token per digit, as Llama-2's does."""

from transformers import LlamaTokenizer


def build_llama2_tokenizer(**options):
    words = ["true", "false", "True", "False"]
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    merges += [("▁", word) for word in words]
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    return LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True, **options)
