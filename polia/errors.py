class PoliaError(ValueError):
    """Bad input or settings. The message is one line that names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))
