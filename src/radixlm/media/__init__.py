"""Pictures, video and audio: reading files, decoding them, and expanding a prompt's placeholders. No PyTorch."""


class MediaError(ValueError):
    """A file cannot be fetched or used. The message gives the cause, and is sent to the client."""
