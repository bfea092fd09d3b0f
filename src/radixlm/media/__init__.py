"""Pictures and video as files: where they come from, how they decode, and where they go in a prompt. No PyTorch."""


class MediaError(ValueError):
    """A file cannot be had or used. The message says why, in words for the client."""
