"""The errors that bad input or a lack of memory cause."""


class StrataError(Exception):
    """The base of all the package's errors. The message names the cause and the remedy."""


class ModelFileError(StrataError):
    """A model is missing, damaged or of a kind that is not supported."""


class ArgumentError(StrataError, ValueError):
    """An option, a prompt or a tensor is not acceptable."""


class PromptTooLongError(ArgumentError):
    """A prompt has more tokens than the context holds."""

    def __init__(self, tokens: int, context: int, is_estimate: bool = False) -> None:
        super().__init__(tokens, context, is_estimate)
        self.count, self.context = f"{'at least ' * is_estimate}{tokens}", context

    def __str__(self) -> str:
        return (
            f"the prompt has {self.count} tokens but the context holds {self.context}; "
            "shorten it, or load the model with a larger context"
        )


class DeviceError(StrataError):
    """A device is absent, or has too little memory."""


class NumericalError(StrataError):
    """The model produced NaN or infinity."""


def reason_for(error: BaseException) -> str:
    """The last line of the first error: Triton wraps it, and puts source code before it."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()[:200]}" if lines else type(error).__name__
