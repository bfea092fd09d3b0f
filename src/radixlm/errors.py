"""The errors a user can cause. Each message is one line that names the cause and the fix."""

OVERFLOW = "context_length_exceeded"  # OpenAI's code, which clients also look for in the message


class StartupError(ValueError):
    """The settings or the checkpoint cannot work."""


class MemoryShortage(StartupError):
    """The model would load if more memory were free."""

    def __init__(self, message: str, num_bytes: int = 1) -> None:
        """At least `num_bytes` are missing."""
        super().__init__(message)
        self.num_bytes = num_bytes


class RequestError(ValueError):
    """A request cannot be served as written."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"

    @property
    def is_overflow(self) -> bool:
        """Whether the request does not fit the model's context."""
        return self.problem.endswith(f"({OVERFLOW})")


class UnknownModel(RequestError):
    """A 404: the request names a model that the server does not have."""

    def __init__(self, problem: str) -> None:
        super().__init__("model", problem)


class TemplateTimeout(RequestError):
    """The chat template was interrupted, so no other form of the conversation is tried."""


class EngineError(RuntimeError):
    """A valid request failed: the queue is full (503), or the engine met a fault or has stopped."""

    def __init__(self, message: str, status_code: int = 500) -> None:
        super().__init__(message)
        self.status_code = status_code


def one_line(error: BaseException, limit: int = 300) -> str:
    """Another library's exception, short enough to quote in one of these messages."""
    return " ".join(str(error).split())[:limit] or type(error).__name__


def first_line(error: BaseException) -> str:
    """The same for PyTorch and compilers, whose later lines are a stack trace."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
