"""The errors by which a model refuses an input. An evaluation counts each as a wrong answer."""


class UnfamiliarInputError(ValueError):
  """An error for an image or a text that a small model has no tokens for."""


class UnfamiliarPictureError(UnfamiliarInputError):
  """An error for an image whose codes would not say what it shows."""


class OpenStartError(UnfamiliarPictureError):
  """An error for an image that was read, but in which either of two markers may be the start."""
