"""Which kind of template a task takes."""

from mvot_jax.environments import tasks
from mvot_jax.environments.interleaved import task as traces
from mvot_jax.environments.protocol import Wording
from mvot_jax.sequences.plan_template import PlanTemplate
from mvot_jax.sequences.template import Template
from mvot_jax.sequences.trace_template import TraceTemplate


def template_for(task: str, wording: Wording, max_actions: int, numbered: bool) -> Template:
  plain = TraceTemplate if task == traces.NAME else Template
  kind = PlanTemplate if tasks.is_planning(task) else plain
  return kind(wording=wording, max_actions=max_actions, numbered=numbered)
