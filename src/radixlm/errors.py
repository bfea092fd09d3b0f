"""The errors a user can cause. Each message is one line that names the cause and the fix."""


class StartupError(ValueError):
    """The settings or the checkpoint cannot work."""
