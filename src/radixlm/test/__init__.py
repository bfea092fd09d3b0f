"""SGLang's names for the evals."""
