"""The `mvot` console script."""

import gc
import sys
import traceback
from collections.abc import Sequence

# None of these imports a library, which takes time.
from mvot_jax import commands
from mvot_jax.experiments import host, interrupts

_COMMANDS = {
  "run": "train a model from scratch, evaluate it, and write a report",
  "generate": "write a dataset with train, validation and test splits",
  "train": "train a model, or resume its training",
  "evaluate": "let a model reason freely about a dataset, and write scores and a report",
  "solve": "reason from one picture and a list of actions, or plan from the picture alone",
  "show": "write a page of the first examples as a model will see them",
  "tokenizer train": "train an image tokenizer on a task or on pictures, or tune Chameleon's",
  "tokenizer roundtrip": "show what a model's image tokenizer does to a picture",
  "convert": "read Chameleon weights, or write any model for transformers",
  "memory": "compile 7B training and decoding for GPUs or a TPU, and say whether they fit",
  "doctor": "check this machine's devices and kernels before a long run",
  "hosted": "put the problems to a model behind an OpenAI-compatible endpoint",
  "compare": "make tables and plots of any runs, with means over seeds and paired differences",
  "study": "train every method on every task, and make the paper's tables and figures",
  "probe": "test whether a model keeps a state when a word problem arrives step by step",
  "bench": "measure speed beside PyTorch's transformers and PEFT",
}
_USAGE = "\n".join(
  [
    "usage: mvot COMMAND [--flag=value ...] [--flagfile=FILE] [--traceback]\n",
    *(f"  {name:21}{summary}" for name, summary in _COMMANDS.items()),
    "\n`mvot COMMAND --help` lists a command's flags.",
  ]
)


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command, and returns its exit status. Bad input costs one line, not a traceback.

  With no `argv` it is the console script, and Ctrl-C ends the process.
  """
  if argv is None:
    status = interrupts.run_as_console(lambda: _main(sys.argv[1:]))
    gc.freeze()  # Or Python would go through all of JAX's objects as it exits.
    return status
  try:
    return _main(argv)
  except KeyboardInterrupt:
    return interrupts.report()


def _main(argv: Sequence[str]) -> int:
  command, *given = argv or ["--help"]
  if command == "tokenizer" and given and given[0] in ("train", "roundtrip", "-h", "--help"):
    command = word if (word := given.pop(0)).startswith("-") else f"{command} {word}"
  if command in ("-h", "--help", "help"):
    print(_USAGE)
    return 0
  host.prepare(compiles_only=command == "memory")
  from mvot_jax.experiments import arguments, failures

  job, shows_calls = None, "--traceback" in given
  try:
    if command not in _COMMANDS:
      raise ValueError(f"unknown command {command!r}; choose from {', '.join(_COMMANDS)}")
    given = list(arguments.expanded(given))
    shows_calls = arguments.wants_traceback(given)
    if command in ("run", "train", "evaluate", "doctor", "tokenizer train"):  # Others may share it.
      host.take_most_of_a_gpu()
    job = arguments.parse(getattr(commands, f"{command.title().replace(' ', '')}Job"), given)
    if command in ("run", "train"):
      host.free_memory_after_compiling()
      if job.model or job.preset.startswith("anole"):
        host.return_freed_memory()
      else:
        host.keep_freed_memory()
    with failures.warnings_as_lines(), interrupts.unwinding():
      getattr(commands, command.replace(" ", "_"))(job)
  except Exception as error:
    if shows_calls:
      traceback.print_exc()
    status, message = failures.explain(error, job)
    print("mvot:", *message.splitlines(), file=sys.stderr)
    return status
  return 0
