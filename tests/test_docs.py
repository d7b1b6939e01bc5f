"""The manual's commands parse, its examples run, and its links and names lead somewhere."""

import dataclasses
import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mvot_jax
from mvot_jax import commands
from mvot_jax.experiments import cli
from mvot_jax.experiments.jobs import parse

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted(ROOT.glob("mvot_jax/shipped/*/*.md"))]
JOBS = [getattr(commands, name) for name in commands.__all__ if name.endswith("Job")]
WITH_PYTHON = [page for page in PAGES[1:] if "```python" in page.read_text()]


def page_id(page):
  return str(page.relative_to(ROOT))


def blocks(page, language):
  return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def looks_the_same(made, shown):
  """Pillow's releases may shade an edge differently."""
  return np.abs(np.array(Image.open(made), int) - np.array(Image.open(shown), int)).mean() < 1


@pytest.fixture(scope="module")
def generator():
  return types.SimpleNamespace(**runpy.run_path(str(DOCS / "generate.py")))


def command_lines(page):
  script = "".join(blocks(page, "sh")).replace("\\\n", " ")
  found = re.findall(r'(?<!pip install )\bmvot ([a-z]+ (?:[^"#\n]|="[^"]*")*)', script)
  return [shlex.split(line) for line in found if "..." not in line]


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_commands_parse_and_flags_exist(page, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  for folder in ("examples", "experiments"):
    Path(folder).symlink_to(ROOT / folder)
  Path("runs/frozenlake").mkdir(parents=True)
  Path("runs/frozenlake/run.flags").write_text("--task=frozenlake")
  for command, *arguments in command_lines(page):
    command += arguments.pop(0).title() if command == "tokenizer" else ""
    parse(getattr(commands, f"{command[0].upper()}{command[1:]}Job"), arguments)
  known = {field.name for job in JOBS for field in dataclasses.fields(job)}
  known |= {"flagfile", "help", "helpfull", "traceback", *(f"no{name}" for name in known)}
  prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
  assert set(re.findall(r"[` \[]--([a-z_]+)", prose)) <= known


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_id)
def test_links_and_names_lead_somewhere(page):
  text = page.read_text()
  for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
    target = page.parent / path if path else page
    assert target.exists()
    if anchor:
      headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
      assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
  for path, name in re.findall(r"`(\w+/[\w/]+\.py):(\w+)`", text):
    assert re.search(rf"(def|class) {name}\b|\n{name}\b[^\n(]* = ", (ROOT / path).read_text()), name
  folders = "benchmarks|docs|environments|examples|experiments|mvot_jax|tests|tokenizers"
  for path in re.findall(rf"[` ]((?:{folders})/[\w/.]*)[` ]", text):
    assert (ROOT / path).exists(), path
  assert set(re.findall(r"\bmvot_jax\.(\w+)", text)) <= {*mvot_jax.__all__, "commands", "__all__"}


def test_the_contents_list_every_page():
  assert "(docs/README.md)" in (ROOT / "README.md").read_text()
  listed = re.findall(r"\((\w+/\w+\.md)\)", (DOCS / "README.md").read_text())
  assert {DOCS / path for path in listed} == set(MANUAL) - {DOCS / "README.md"}


def test_the_reference_is_current(generator):
  """If it is not, run `python docs/generate.py`."""
  assert (DOCS / "reference/api.md").read_text() == generator.reference()


def test_the_reference_has_every_public_name_and_no_private_one(generator):
  text = generator.reference()
  assert sorted(re.findall(r"^### `(\w+)`", text, re.MULTILINE)) == sorted(mvot_jax.__all__)
  assert set(re.findall(r"commands\.(\w+)\(", text)) == set(commands.__all__)
  assert not re.findall(r"[`.](network|processor|origin|loaded_as|tree_\w*flatten\w*|given)`", text)


def test_the_worked_episode_is_current(generator, tmp_path):
  """If it is not, run `python docs/generate.py`, and read the page's prose again."""
  runs, mask = generator.layout()
  folder = DOCS / "tutorial"
  assert generator.TABLE.search((folder / "episode.md").read_text())[0] == generator.table(runs)
  assert Image.open(folder / "episode_mask.png").info["Comment"] == generator.digest(runs, mask)
  model, problem = generator.worked_example()
  model.solve(problem).save(tmp_path / "frames.png")
  assert looks_the_same(tmp_path / "frames.png", folder / "episode_frames.png")


def test_the_map_has_every_equation_table_and_figure():
  first, second = (DOCS / "reference/papers.md").read_text().split("\n## ")[1:]
  for part, counts in [(first, (5, 16, 10)), (second, (0, 1, 5))]:
    rows = re.findall(r"^\| (?:Equation|Table|Figure).*", part, re.MULTILINE)
    assert [row for row in rows if not re.search(r"`[\w/]+\.py:\w+`", row)] == []
    cells = " ".join(re.findall(r"^\| (.*?) \|", part, re.MULTILINE))
    for kind, count in zip(("Equation", "Table", "Figure"), counts, strict=True):
      numbers = re.findall(r"\d+", " ".join(re.findall(rf"{kind}s? ((?:\d|, |and| )+)", cells)))
      assert sorted(map(int, numbers)) == list(range(1, count + 1))


def test_the_readmes_examples_run(tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  for line in command_lines(ROOT / "README.md")[1:]:  # The shipped models' tests run the first.
    assert cli.main(line) == 0
  exec("".join(blocks(ROOT / "README.md", "python")), names := {})
  assert "The answer is" in capsys.readouterr().out
  assert names["trace"].answer == mvot_jax.read_problems("runs/lakes")[0].answer


@pytest.mark.parametrize(("index", "picture"), [(0, "trace.png"), (1, "search.png")])
def test_the_readmes_commands_make_its_pictures(tmp_path, monkeypatch, index, picture):
  monkeypatch.chdir(ROOT)
  found = re.findall(r"`mvot (.*)` makes this picture", (ROOT / "README.md").read_text())
  assert cli.main([*found[index].split(), f"--out={tmp_path}"]) == 0
  assert looks_the_same(tmp_path / "trace.png", DOCS / picture)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_PYTHON, ids=page_id)
def test_a_pages_python_prints_what_it_shows(page, fixtures, tmp_path, monkeypatch, capsys):
  """A text block that follows a Python block is the start of its output."""
  monkeypatch.chdir(tmp_path)
  Path("DIR").symlink_to(fixtures / "v1/tfds")
  script = types.ModuleType("page_of_the_manual")  # A task's class is found by its module.
  monkeypatch.setitem(sys.modules, script.__name__, script)
  pattern = r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?"
  for code, shown in re.findall(pattern, page.read_text(), re.DOTALL):
    assert not re.findall(r"\.(_[a-z]\w*|network|processor|origin)\b|mvot_jax\.\w+ import", code)
    exec(code, vars(script))
    assert capsys.readouterr().out[: len(shown)] == shown


def test_the_manuals_json_is_read(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  Path("a").mkdir()
  for name in ("a/0.png", "a/1.png"):
    Image.new("RGB", (48, 48)).save(name)
  Path("own.jsonl").write_text(*blocks(DOCS / "how_to/own_task.md", "json"))
  assert mvot_jax.read_problems("own.jsonl")[0].executed == ("Go right.",)
  Path("wording.json").write_text(*blocks(DOCS / "how_to/anole.md", "json"))
  model = mvot_jax.load("maze-small").with_task("maze", "wording.json")
  (problem,) = mvot_jax.draw_problems("maze", 1)
  assert model.episode(problem).parts[0].text.startswith("Text before the list of actions: ")
