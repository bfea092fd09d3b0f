"""What runs on every rank. A `Worker` owns the weights, the KV pools and the CUDA graphs, and carries out plans."""
