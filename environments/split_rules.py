"""Which rules divide data into training, validation and test problems."""

import enum


class SplitRules(enum.IntEnum):
  """A run stores the rules that it began with, so that it resumes on the very same problems."""

  ORIGINAL = 1  # Of runs begun before version 0.3. They can let test prompts into training.
  DISJOINT = 2
