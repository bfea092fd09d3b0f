"""Picture and video files: reading them, decoding them, and expanding their placeholders in a prompt. No PyTorch."""


class MediaError(ValueError):
    """A file cannot be fetched or used. The message gives the cause, and is sent to the client."""
