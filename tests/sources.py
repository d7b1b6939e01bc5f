"""Small sources of problems, for tests of what reads one."""

from mvot_jax.data.problems import fresh_source
from mvot_jax.data.source import Listed


def listed(source, problems):
  """Returns a source of the same task and validation problems that trains on these alone."""
  return Listed(task=source.task, stored=problems, validation=source.validation)


def fresh_problems(task, count, sizes=(), broad_share=0.0, **options):
  """Returns the first problems that training draws afresh."""
  return fresh_source(task, 0, sizes, broad_share, validation_count=0, **options).sample(0, count)
