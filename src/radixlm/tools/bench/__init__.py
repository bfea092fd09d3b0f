"""The benchmarks, over one set of datasets, one load generator and one way to plot."""
