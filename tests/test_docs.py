"""The manual's commands parse, its examples run, and its links and names lead somewhere."""

import dataclasses
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mvot_jax
from mvot_jax import commands
from mvot_jax.experiments import cli
from mvot_jax.experiments.arguments import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("mvot_jax/shipped/*/*.md")]
JOBS = [getattr(commands, name) for name in commands.__all__ if name.endswith("Job")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
  return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def command_lines(page):
  script = "".join(blocks(page, "sh")).replace("\\\n", " ")
  found = re.findall(r'(?<!pip install )\bmvot ([a-z]+ (?:[^"#\n]|="[^"]*")*)', script)
  return [shlex.split(line) for line in found if "..." not in line]


@each_page
def test_commands_parse_and_flags_exist(page, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  Path("experiments").symlink_to(ROOT / "experiments")
  Path("runs/frozenlake").mkdir(parents=True)
  Path("runs/frozenlake/run.flags").write_text("--task=frozenlake")
  for command, *arguments in command_lines(page):
    parse(getattr(commands, f"{command.title()}Job"), arguments)
  known = {field.name for job in JOBS for field in dataclasses.fields(job)}
  known |= {"flagfile", "help", "helpfull", "traceback", *(f"no{name}" for name in known)}
  prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
  assert set(re.findall(r"[` \[]--([a-z_]+)", prose)) <= known


@each_page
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


def test_the_map_has_every_equation_table_and_figure():
  first, second = (ROOT / "docs/paper_map.md").read_text().split("\n## ")[1:]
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


def test_the_readmes_command_makes_its_picture(tmp_path):
  (command,) = re.findall(r"`mvot (.*)` makes this picture", (ROOT / "README.md").read_text())
  assert cli.main([*command.split(), f"--out={tmp_path}"]) == 0
  made, shown = (np.array(Image.open(x / "trace.png"), int) for x in (tmp_path, ROOT / "docs"))
  assert np.abs(made - shown).mean() < 1  # Pillow's releases may shade an edge differently.


def test_the_manuals_examples_run(fixtures, tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  Path("DIR").symlink_to(fixtures / "v1/tfds")
  for page in PAGES[1:]:
    exec("".join(blocks(page, "python")), {})
  assert "\n1.0\n" in capsys.readouterr().out
  Path("a").mkdir()
  for name in ("a/0.png", "a/1.png"):
    Image.new("RGB", (48, 48)).save(name)
  Path("own.jsonl").write_text(*blocks(ROOT / "docs/own_tasks.md", "json"))
  assert mvot_jax.read_problems("own.jsonl")[0].executed == ("Go right.",)
  Path("wording.json").write_text(*blocks(ROOT / "docs/anole.md", "json"))
  mvot_jax.load("maze-small").with_task("maze", "wording.json")
