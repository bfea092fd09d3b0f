"""SGLang's names for the benchmarks."""
