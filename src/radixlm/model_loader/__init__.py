"""Reads a checkpoint's tensors into a model's layers: at start-up, in a live weight update, and for LoRA adapters."""
