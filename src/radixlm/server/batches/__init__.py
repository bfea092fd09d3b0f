"""OpenAI's files and batches, kept on disk so that they outlive the server."""

from radixlm.server.batches.api import routes
from radixlm.server.batches.runner import Runner
from radixlm.server.batches.storage import Storage

__all__ = ["Runner", "Storage", "routes"]
