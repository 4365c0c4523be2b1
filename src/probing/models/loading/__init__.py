"""Loading of models, adapters and tokenizers in a given precision."""
