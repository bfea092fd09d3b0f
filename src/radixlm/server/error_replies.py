"""Writes an error in the shape that the clients of its route read."""

from typing import Any

from radixlm.server import anthropic, ollama, serialization


def error_body_for(path: str, error: Exception) -> dict[str, Any]:
    if path.startswith(anthropic.routes.prefix):
        return anthropic.reply.error_body(error)
    if path.startswith(f"{ollama.routes.prefix}/"):
        return ollama.reply.error_body(error)
    return serialization.error_body(error)
