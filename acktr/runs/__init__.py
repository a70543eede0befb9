"""What a run leaves on disk and shows on screen."""

__all__: list[str] = []
