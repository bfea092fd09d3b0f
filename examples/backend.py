"""The backend that the examples run on: the server whose URL is on the command line, or else a small local model."""

import sys

import radixlm as sgl


def from_command_line():
    if len(sys.argv) > 1:
        return sgl.RuntimeEndpoint(sys.argv[1])
    return sgl.Engine(model_path="HuggingFaceTB/SmolLM2-135M-Instruct", max_total_tokens=16384)
