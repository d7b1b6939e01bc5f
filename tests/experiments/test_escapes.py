"""Users' names stay text in tables and plots."""

import csv
import html
import io
import re
from xml.etree import ElementTree

import markdown_it
import pytest

from mvot_jax.experiments.report.page import plot_curves
from mvot_jax.experiments.report.table import Table, escape_markdown

NAMES = [
  *("![x](x.png)", "[a](b)", "*a* **b** _c_ __d__", "`a`", "~~a~~", "a|b", "a\\|b", "a\\"),
  *("<b>a</b>", "&amp;", "$a$", "<http://example.invalid>", "change_weight=3.0"),
]


def table(name):
  return Table("name", "Title", "Note.", [{name: name, "Seeds": 1}])


@pytest.mark.parametrize("name", NAMES)
def test_markdown_renders_a_name_as_it_is(name):
  parser = markdown_it.MarkdownIt("commonmark").enable(["table", "strikethrough"])
  cells = re.findall("<t[hd]>(.*)</t[hd]>", parser.render(table(name).as_markdown()))
  assert not any("<" in cell for cell in cells)
  assert list(map(html.unescape, cells)) == [name, "Seeds", name, "1"]


def test_markdown_leaves_usual_names_alone_and_makes_no_links():
  assert escape_markdown("L_D, change_weight=3.0 (a-1)") == "L_D, change_weight=3.0 (a-1)"
  assert escape_markdown("gs://a www.b c@d") == r"gs\://a www\.b c\@d"


@pytest.mark.parametrize(
  ("name", "latex"),
  [
    ("[1] *a", "{[}1{]} {*}a"),
    (r"\input{x}", r"\textbackslash{}input\{x\}"),
    ("a|b --c", r"a\textbar{}b -{}-c"),
    ("MODEL_DIR, L_D_2, L_D", r"MODEL\_DIR, L\_D\_2, $L_D$"),
  ],
)
def test_latex_sets_a_name_as_it_is(name, latex):
  assert f"\n{latex} & 1 \\\\\n" in table(name).as_latex()


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@a", "  =1", "\t=1", "\r=1"])
def test_no_cell_or_heading_is_a_formula(name):
  rows = list(csv.reader(io.StringIO(table(name).as_csv())))
  assert len(rows) == 2 and all(row[0][0] in "'\\" for row in rows)


def test_line_breaks_and_stray_bytes_are_spelled_out():
  made = table("a\n\nb\x1b\udcff")
  assert made.texts() == [[r"a\n\nb\x1b\udcff", "1"]]
  assert [x.encode().count(b"\n") for x in (made.as_markdown(), made.as_csv())] == [3, 2]


def test_a_plot_shows_the_names_of_a_users_terms():
  plot = plot_curves([{"step": 1, "loss": 1.0, r"$\nonsense$": 1.0, "_hidden\x01": 2.0}])
  svg = plot.files["svg"].decode()
  ElementTree.fromstring(svg)
  assert "nonsense" in svg and "_hidden" in svg
