"""Runs one forward pass: builds its inputs, owns the KV pools, and replays CUDA graphs or CPU recordings."""
