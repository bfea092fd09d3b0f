"""Between text and token ids: tokenizers, chat templates, incremental detokenising and stop strings."""
