"""The `mvot` console script."""

import importlib
import signal
import sys
from collections.abc import Sequence

from absl import flags

from mvot_jax.experiments import host
from mvot_jax.experiments.arguments import parse

_COMMANDS = {
  "run": "train a model from scratch, evaluate it, and write a report",
  "generate": "write a dataset with train, validation and test splits",
  "train": "train a model, or resume its training",
  "evaluate": "let a model reason freely about a dataset, and write scores and a report",
  "solve": "reason from one picture and a list of actions",
  "convert": "read Chameleon weights, or write any model for transformers",
  "plan": "compile the 7B training step for a TPU, and say whether it fits",
  "doctor": "check this machine's devices and kernels before a long run",
  "hosted": "put the problems to a model behind an OpenAI-compatible endpoint",
  "study": "train every method on every task, and make the paper's tables and figures",
  "probe": "test whether a model keeps a state when a word problem arrives step by step",
  "bench": "measure speed beside PyTorch's transformers and PEFT",
}
_USAGE = "\n".join(
  [
    "usage: mvot COMMAND [--flag=value ...] [--flagfile=FILE]\n",
    *(f"  {name:10}{summary}" for name, summary in _COMMANDS.items()),
    "\n`mvot COMMAND --help` lists a command's flags.",
  ]
)


def _call(command: str, argv: Sequence[str]) -> None:
  """Imports only what this command needs. `mvot_jax.commands` has the same pairs of names."""
  module = importlib.import_module(f"mvot_jax.experiments.{command}")
  getattr(module, command)(parse(getattr(module, f"{command.title()}Job"), argv))


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command, and returns its exit status. Bad input costs one line, not a traceback."""
  command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
  if command in ("-h", "--help", "help"):
    print(_USAGE)
    return 0
  try:
    if command not in _COMMANDS:
      raise ValueError(f"unknown command {command!r}; choose from {', '.join(_COMMANDS)}")
    host.prepare(offline_tpu=command == "plan")
    _call(command, arguments)
  except InterruptedError as error:
    print(f"mvot: {error}", file=sys.stderr)
    return 128 + signal.SIGTERM
  except (ValueError, OSError, FloatingPointError, flags.Error) as error:
    print("mvot: error:", *str(error).splitlines(), file=sys.stderr)
    return 1
  except RuntimeError as error:
    if "RESOURCE_EXHAUSTED" not in str(error):
      raise
    advice = "lower --batch_size or --branches, or spread the model with --mesh"
    print(f"mvot: error: out of device memory; {advice}", file=sys.stderr)
    return 1
  except MemoryError:
    print("mvot: error: out of memory; choose a smaller model, batch or dataset", file=sys.stderr)
    return 1
  except KeyboardInterrupt:
    print("mvot: interrupted; the same command continues", file=sys.stderr)
    return 130
  return 0
