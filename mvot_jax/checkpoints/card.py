"""A model's card: the README.md that says what it is for, what it learned from and how it loads."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import yaml
from etils import epath

from mvot_jax.backbones.base import Index

FILE = "README.md"
_OURS = (
  "<!-- mvot-jax writes this card anew with each save. To keep your edits, delete this line. -->"
)
_MOST_SOURCES = 20


class Listing(NamedTuple):
  """What a card says beyond the model's index.

  Attributes:
    name: What `load` is given.
    base: The hub id of the weights that were tuned, if they have one.
    license: The hub's name for the licence, if one was chosen.
    needs: The arguments of `load` that take the user's own objects.
    scores: What `evaluate` returned.
  """

  name: str = "path/to/this/folder"
  base: str = ""
  license: str = ""
  needs: Collection[str] = ()
  scores: Mapping[str, Any] | None = None


def write(folder: epath.Path, index: Index, listing: Listing) -> None:
  """Writes the card of a model, unless the folder has a README.md of someone else's."""
  path = folder / FILE
  if not path.exists() or _OURS.encode() in path.read_bytes():
    path.write_bytes(_render(index, listing).encode())


def _render(index: Index, listing: Listing) -> str:
  header = {"library_name": "mvot-jax", "tags": ["mvot", "visual-reasoning", "jax"]}
  header |= {"license": listing.license} if listing.license else {}
  header |= {"base_model": listing.base} if listing.base else {}
  method, priors = index["method"], index.get("priors")
  rows = {
    "Tasks": ", ".join(map(_code, index["tasks"])) or "none yet",
    "Method": f"{_code(method['name'])}, with the context {_code(method['context'])}",
    "Drawing": index["draw"],
    "Backbone": _code(listing.base or index["backbone"]),
    "Priors": "not recorded" if priors is None else ", ".join(map(_code, priors)) or "none",
    "Data": "; ".join(_describe_data(index)) or "not recorded",
    "Scores": " ".join(_describe_scores(index, listing.scores)) or "none recorded",
    "Licence": _describe_licence(index, listing.license),
  }
  lines = [
    f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
    f"{_OURS}\n",
    "# A model of mvot-jax\n",
    "```python\nimport mvot_jax\n",
    f"model = mvot_jax.load({listing.name!r}{_own_code(listing)})\n```\n",
    "| | |\n|---|---|",
    *(f"| {name} | {value} |" for name, value in rows.items()),
  ]
  return "\n".join(lines) + "\n"


def _own_code(listing: Listing) -> str:
  """Returns the arguments of `load` for the user's own objects, which a folder only names."""
  return "".join(f", {kind}=..." for kind in listing.needs)


def _describe_data(index: Index) -> Iterator[str]:
  sources = index.get("data", {}).get("sources", ())
  for source in sources[:_MOST_SOURCES]:
    if source["kind"] == "unknown":
      continue
    origin = "generated problems" if source["kind"] == "fresh" else "stored problems"
    words = f"{origin} of {_code(source['task'])}"
    if name := source.get("name"):
      words += f" from {_code(name)}"
    if sizes := source.get("sizes"):
      words += f", of sizes {_code(', '.join(sizes))}"
    if held_out := source.get("held_out"):
      words += f", without {_code('; '.join(held_out))}"
    yield words
  if len(sources) > _MOST_SOURCES:
    yield f"and {len(sources) - _MOST_SOURCES} more sources"


def _describe_scores(index: Index, scores: Mapping[str, Any] | None) -> Iterator[str]:
  for task, each in (scores.get("by_task", {"": scores}) if scores else {}).items():
    low, high = each["accuracy_interval"]
    problems = " ".join([f"{each['count']} problems", *([f"of {_code(task)}"] if task else [])])
    settings = each.get("strategy", {}) | (each.get("sampling") or {})
    how = ", ".join([each["mode"], *(f"{name}={value}" for name, value in settings.items())])
    yield (
      f"{each['accuracy']:.1%} right ({low:.1%} to {high:.1%}) on {problems}, {how}, where the "
      f"commonest answer has {each['majority_class_accuracy']:.1%}."
    )
    if met := each.get("trained_on", 0) + each.get("maybe_trained_on", 0):
      yield f"Training may have met {met} of them."
  losses = [line["validation_loss"] for line in index["history"] if "validation_loss" in line]
  if losses and isinstance(losses[-1], float):
    yield f"The run's last validation loss, teacher-forced, was {losses[-1]:.3g}."


def _describe_licence(index: Index, name: str) -> str:
  own = f"{_code(name)}." if name else "Whoever trained it has named none."
  return own if index["backbone"] == "scratch" else f"{own} That of the base's weights applies too."


def _code(text: object) -> str:
  """Returns a user's text as a span of code, which can neither end early nor leave its cell."""
  return "`" + " ".join(str(text).replace("`", "'").split()).replace("|", "\\|") + "`"
