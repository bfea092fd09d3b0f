"""OpenAI's files and batches, kept on disk so that they outlive the server."""

from radixlm.server.batches.api import routes
from radixlm.server.batches.async_store import AsyncBatchStore
from radixlm.server.batches.runner import BatchRunner

__all__ = ["AsyncBatchStore", "BatchRunner", "routes"]
