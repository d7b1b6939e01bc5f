"""Writes the generated parts of the manual: `python docs/generate.py`.

Those are reference/api.md, and the table and pictures of tutorial/episode.md. The reference is read
from the source with `ast`, so that all versions of Python and of the libraries give the same text.
"""

import ast
import hashlib
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import mvot_jax
from mvot_jax import commands

DOCS = Path(__file__).parent
WIDTH = 100

# The reference

OPENING = """\
# Reference

<!-- Written by docs/generate.py from the docstrings. Edit those, and run it again. -->

These are the public names of `mvot_jax` and `mvot_jax.commands`. A name or a member that is not on
this page is private, and may change. [The tutorial](../tutorial/python.md) shows them in use, and
[the glossary](glossary.md) explains the terms. In an array's shape, B counts the rows of a batch, T
tokens, V the vocabulary, K codes, and D the width of a vector."""
COMMANDS = """\
Each function takes a job, which is a frozen dataclass whose fields are the command's flags.
`mvot COMMAND --helpfull` lists them, and [Commands](commands.md) explains them."""
SECTIONS = {  # The modules whose names each one holds.
  "Models": ("api", "training.new_model", "model"),
  "Problems and tasks": ("environments", "task"),
  "Episodes and batches": ("episode", "sequences.batch"),
  "Traces and scores": ("sampling.trace", "sampling.checks", "scoring"),
  "Sessions and searches": ("sampling.session", "sampling.node", "imagining"),
  "Methods, contexts and tokenizers": ("sequences", "tokenizers", "checkpoints"),
  "Training": ("training",),
}
MADE_BY_THE_LIBRARY = (
  "Attention",
  "Batch",
  "Model",
  "Node",
  "Problem",
  "Replay",
  "Session",
  "Step",
  "Trace",
)
PRIVATE = {
  "Batch": ("shape", "tokens", "positions", "forks", "stem_lengths", "leaf_lengths", "vectors"),
  "Model": ("tree_flatten_with_keys", "tree_unflatten"),
  "Method": ("is_built_in", "draws_each_move"),
  "Problem": (
    *("definition", "key", "focus", "step_words", "with_frames", "other_art", "flaw"),
    *("given_images", "can_show_search", "prompt_key", "shown_keys"),
  ),
  "Node": ("processor", "token_log_probs", "passes"),
  "Step": ("decode",),
  "Trace": ("given", "record", "outcome"),
}


class Definition(NamedTuple):
  name: str
  module: str
  node: ast.stmt
  constants: dict[str, ast.expr]  # What its module assigns, which a default may name.


def reference() -> str:
  found, sections = definitions("__init__"), {}
  for title, modules in SECTIONS.items():
    sections[title] = []
    for module in modules:
      sections[title] += [each for each in found if f"{each.module}.".startswith(f"{module}.")]
      found = [each for each in found if each not in sections[title]]
  if found:
    raise ValueError(f"add the module {found[0].module} to SECTIONS")
  contents = [
    f"- **{title}**: " + ", ".join(f"[`{x.name}`](#{x.name.lower()})" for x in members)
    for title, members in sections.items()
  ]
  parts = [OPENING, "\n".join([*map(filled, contents), "- **[Commands](#commands)**"])]
  for title, members in sections.items():
    parts += [f"## {title}", *itertools.chain.from_iterable(map(entry, members))]
  return "\n\n".join([*parts, "## Commands", COMMANDS, command_table()]) + "\n"


def definitions(front: str) -> list[Definition]:
  """Those of the names in a module's `__all__`, by module and then in the order of the source."""
  tree, found = parsed(front), []
  public = commands.__all__ if front == "commands" else mvot_jax.__all__
  imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
  for source in (node for node in imports if node.module.startswith("mvot_jax.")):
    module = parsed(path := source.module.removeprefix("mvot_jax."))
    for node in module.body:
      name = getattr(node.targets[0] if isinstance(node, ast.Assign) else node, "id", None)
      if (name := getattr(node, "name", name)) in public and name in (x.name for x in source.names):
        found.append(Definition(name, path, with_inherited(node), constants_of(module)))
  if missing := set(public) - {each.name for each in found}:
    raise ValueError(f"found no definition of {min(missing)}")
  return found


def with_inherited(node: ast.stmt) -> ast.stmt:
  """Gives a `Simulator` or a `Puzzle` the members of their private base class, `Game`."""
  if "Game" not in map(ast.unparse, getattr(node, "bases", ())):
    return node
  game = next(x for x in parsed("environments.game").body if getattr(x, "name", "") == "Game")
  summary, _, own = ast.get_docstring(node).partition("\n\nAttributes:")
  shared = ast.get_docstring(game).partition("\n\nAttributes:")[2]
  docstring = ast.Expr(ast.Constant(f"{summary}\n\nAttributes:{shared}{own}"))
  node.body = [docstring, *node.body[1:], *game.body[1:]]
  return node


def parsed(module: str) -> ast.Module:
  return ast.parse((DOCS.parent / "mvot_jax" / f"{module.replace('.', '/')}.py").read_text())


def constants_of(module: ast.Module) -> dict[str, ast.expr]:
  assignments = (node for node in module.body if isinstance(node, ast.Assign))
  return {ast.unparse(node.targets[0]): node.value for node in assignments}


def entry(definition: Definition) -> Iterator[str]:
  name, _, node, constants = definition
  yield f"### `{name}`"
  if isinstance(node, ast.FunctionDef):
    yield signature(name, parameters(node, constants))
    yield from paragraphs(node)
    return
  private = PRIVATE.get(name, ())
  functions = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
  fields = {each.target.id: each for each in node.body if isinstance(each, ast.AnnAssign)}
  is_dataclass = any("dataclass" in ast.unparse(each) for each in node.decorator_list)
  if "__init__" in functions and name not in MADE_BY_THE_LIBRARY:
    yield signature(name, parameters(functions["__init__"], constants))
  elif is_dataclass and name not in MADE_BY_THE_LIBRARY:
    yield signature(name, [field_parameter(*each) for each in fields.items()])
  yield from paragraphs(node, private)
  described = re.findall(r"^  (\w+):", ast.get_docstring(node) or "", re.MULTILINE)
  others = [each for each in fields if each not in (*private, *described)]
  if others and name in MADE_BY_THE_LIBRARY:
    yield f"Fields: {', '.join(f'`{each}`' for each in others)}."
  for member, function in functions.items():
    decorators = " ".join(map(ast.unparse, function.decorator_list))
    is_property = "property" in decorators
    # An override has no docstring of its own: it stands under the base class.
    if member.startswith("_") or member in private or not (is_property or paragraphs(function)):
      continue
    note = " (property)" * is_property + " (abstract)" * ("abstract" in decorators)
    yield f"#### `{name}.{member}`{note}"
    if not is_property:
      yield signature(member, parameters(function, constants))
    yield from paragraphs(function)


def parameters(function: ast.FunctionDef, constants: dict[str, ast.expr]) -> list[str]:
  def shown(argument: ast.arg, default: ast.expr | None) -> str:
    value = default and constants.get(ast.unparse(default), default)
    return f"{argument.arg}={ast.unparse(value)}" if value else argument.arg

  given = function.args
  defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
  found = [each for each in map(shown, given.args, defaults) if each != "self"]
  found += [f"*{given.vararg.arg}"] if given.vararg else ["*"] * bool(given.kwonlyargs)
  found += map(shown, given.kwonlyargs, given.kw_defaults)
  return [*found, f"**{given.kwarg.arg}"] if given.kwarg else found


def field_parameter(name: str, field: ast.AnnAssign) -> str:
  if name == "_":  # dataclasses.KW_ONLY
    return "*"
  default = field.value and ast.unparse(field.value)
  if isinstance(field.value, ast.Call):
    options = {each.arg: ast.unparse(each.value) for each in field.value.keywords}
    default = options.get("default", "default_factory" in options and "{}")
  return f"{name}={default}" if default else name


def signature(name: str, given: list[str]) -> str:
  words = [each.replace("'", '"').replace(" ", "\0") for each in given]  # None is split.
  lines = textwrap.fill(f"{name}({', '.join(words)})", WIDTH, subsequent_indent="    ")
  return "```py\n" + lines.replace("\0", " ") + "\n```"


def paragraphs(node: ast.stmt, private: tuple[str, ...] = ()) -> list[str]:
  """A docstring as Markdown. `Args:` and `Attributes:` become lists."""
  found = []
  for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
    heading, _, rest = paragraph.partition("\n")
    if heading not in ("Args:", "Attributes:"):
      found.append(filled(paragraph))
      continue
    items = re.findall(r"^  (\w+): (.*(?:\n    .*)*)", rest, re.MULTILINE)
    lines = (filled(f"- `{name}`: {text}") for name, text in items if name not in private)
    found += [heading.replace("Args", "Arguments"), "\n".join(lines)]
  return found


def filled(text: str) -> str:
  indent, words = "  " * text.startswith("- "), " ".join(text.split())
  options = {"break_long_words": False, "break_on_hyphens": False}
  return textwrap.fill(words, WIDTH, subsequent_indent=indent, **options)


def command_table() -> str:
  found = {each.name: each.node for each in definitions("commands")}
  lines = ["| Call | What it does and returns |", "|---|---|"]
  for name in sorted(name for name in found if name.islower()):
    text = " ".join(ast.get_docstring(found[name]).split())
    job = f"{name.title().replace('_', '')}Job"
    assert job in found
    lines.append(f"| `commands.{name}(commands.{job}(...))` | {text} |")
  return "\n".join(lines)


# The worked episode

TABLE = re.compile(r"(?<=<!-- docs/generate.py writes this table. -->\n\n).*?(?=\n\n)", re.DOTALL)
COLOURS = {"trunk": "#4c78a8", "stem": "#54a24b", "words": "#e4822f", "picture": "#b279a2"}


class Token(NamedTuple):
  node: str  # Of the prefix tree, such as "2 stem".
  position: int
  label: str
  target: str = ""  # Only a leaf's tokens predict anything.
  weight: float = 0.0
  marker_weight: float = 0.0


def worked_example() -> tuple[mvot_jax.Model, mvot_jax.Problem]:
  """The same as on the page."""
  (problem,) = mvot_jax.draw_problems("frozenlake", 1, split="test", seed=24, sizes=[3])
  return mvot_jax.load("frozenlake-small"), problem


def layout() -> tuple[list[list[Token]], np.ndarray]:
  """The tokens of the packed episode, with runs of codes folded, and which of those see which."""
  model, problem = worked_example()
  batch = model.pack([episode := model.episode(problem)])
  # With all weights zero, a token attends equally to all that it may see, and nothing underflows.
  weights, labels = jax.tree.map(np.zeros_like, model).attention(episode)
  mask, shape = weights[0] > 0, batch.shape
  spans = {"trunk": (0, shape.trunk)}
  for branch in range(shape.branches):
    leaves = shape.context + branch * shape.leaves
    spans[f"{branch + 1} stem"] = shape.trunk + branch * shape.stem, shape.stem
    spans[f"{branch + 1} words"] = leaves, shape.words
    spans[f"{branch + 1} picture"] = leaves + shape.words, shape.frame
  ids, pad = batch.tokens[0], model.processor.vocabulary.pad
  places = [(node, at) for node, (start, n) in spans.items() for at in range(start, start + n)]
  places = [(node, at) for node, at in places if ids[at] != pad]
  names = {ids[at]: label for (_, at), label in zip(places, labels, strict=True)}
  tokens = []
  for node, at in places:
    predicted, leaf = (), at - shape.context
    if leaf >= 0:
      scales = batch.weights[0, leaf], batch.marker_weights[0, leaf]
      predicted = names[batch.targets[0, leaf]], *map(float, scales)
    tokens.append(Token(node, int(batch.positions[0, at]), names[ids[at]], *predicted))
  assert [token.position + 1 for token in tokens] == mask.sum(axis=1).tolist()

  def kind(index: int) -> object:
    token = tokens[index]
    return (token.node, is_code(token.target), *token[-2:]) if is_code(token.label) else index

  runs = [list(run) for _, run in itertools.groupby(range(len(tokens)), kind)]
  lasts = [run[-1] for run in runs]
  return [[tokens[index] for index in run] for run in runs], mask[np.ix_(lasts, lasts)]


def is_code(label: str) -> bool:
  return label.startswith("<code")


def folded(labels: list[str], most: int = 30) -> str:
  if is_code(labels[0]):
    return f"{len(labels)} code{'s' * (len(labels) > 1)}"
  return textwrap.shorten(labels[0], most, placeholder=" ...")


def table(runs: list[list[Token]]) -> str:
  def cell(labels: list[str]) -> str:
    return folded(labels) if is_code(labels[0]) or not labels[0] else f"`{folded(labels)}`"

  lines = [
    "| Node | Position | Token | Predicts | `weights` | `marker_weights` |",
    "|---" * 6 + "|",
  ]
  for node, members in itertools.groupby(runs, lambda run: run[0].node):
    for index, run in enumerate(members):
      first, span = run[0], " to ".join(map(str, sorted({run[0].position, run[-1].position})))
      cells = [f"**{title(node)}**" * (index == 0), span, cell([token.label for token in run])]
      cells.append(cell([token.target for token in run]))
      cells += [f"{scale:g}" * bool(first.target) for scale in first[-2:]]
      lines.append(f"| {' | '.join(cells)} |")
  return "\n".join(lines)


def title(node: str) -> str:
  return node if node == "trunk" else "branch {}, {}".format(*node.split())


def digest(runs: list[list[Token]], mask: np.ndarray) -> str:
  """Stored in the picture, whose pixels vary with Matplotlib's releases."""
  return hashlib.sha256(table(runs).encode() + mask.tobytes()).hexdigest()


def draw_mask(runs: list[list[Token]], mask: np.ndarray, path: Path) -> None:
  nodes, figure = [run[0].node for run in runs], Figure((10, 9), layout="constrained")
  kinds = [list(COLOURS).index(node.split()[-1]) + 1 for node in nodes]
  axes, palette = figure.subplots(), ListedColormap(["white", *COLOURS.values()])
  axes.pcolormesh(mask * kinds, cmap=palette, edgecolors="#eeeeee", linewidth=0.3)
  labels = [folded([token.label for token in run], 20) for run in runs]
  middles, start = np.arange(len(runs)) + 0.5, 0
  axes.set_xticks(middles, labels, rotation=90, fontsize=8)
  axes.set_yticks(middles, labels, fontsize=8)
  axes.tick_params(length=0)
  axes.set(xlabel="The token that is seen", ylabel="The token that looks", ylim=(len(runs), 0))
  for node, members in itertools.groupby(nodes):
    middle = start + (count := len(list(members))) / 2
    colour = COLOURS[node.split()[-1]]
    axes.text(len(runs) + 0.5, middle, title(node), color=colour, va="center", weight="bold")
    start += count
    axes.axhline(start, color="#555555", linewidth=0.6)
    axes.axvline(start, color="#555555", linewidth=0.6)
  figure.savefig(path, dpi=90, metadata={"Software": None, "Comment": digest(runs, mask)})


def main() -> None:
  (DOCS / "reference/api.md").write_text(reference())
  (runs, mask), page = layout(), DOCS / "tutorial/episode.md"
  page.write_text(TABLE.sub(lambda _: table(runs), page.read_text()))
  draw_mask(runs, mask, DOCS / "tutorial/episode_mask.png")
  model, problem = worked_example()
  model.solve(problem).save(DOCS / "tutorial/episode_frames.png")


if __name__ == "__main__":
  main()
