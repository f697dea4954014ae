class PoliaError(ValueError):
    """Bad input or settings. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class DivergedError(PoliaError):
    """The weights are past saving."""


class WriteError(PoliaError):
    """A file cannot be written, most often because the disk is full."""


class EvaluationError(PoliaError):
    """Rows could not be answered or scored. Training can go on."""
