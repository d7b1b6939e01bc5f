"""Flag files, help, and output folders."""

import contextlib
import dataclasses
import io
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from PIL import Image

from mvot_jax import commands
from mvot_jax.experiments import cli, recipes
from mvot_jax.experiments.jobs import parse
from mvot_jax.io import outputs

TABLE_2 = Path(__file__).parents[2] / "experiments/table2"


@pytest.mark.parametrize("method", ["direct", "cot", "cot_no_layout", "interleaved", "mvot"])
def test_an_anole_row_has_the_papers_settings(method):
  job = parse(commands.RunJob, [f"--flagfile={TABLE_2}/anole_{method}.flags"])
  config = job.apply_to(recipes.for_chameleon(job.preset))
  assert (config.reasoning.method, config.seed) == (method, 42)
  assert (config.supervised.epochs, config.optimization.learning_rate) == (40, 2e-4)
  rows = config.rows.batch_size * config.supervised.accumulate
  if method in ("interleaved", "mvot"):  # Table 8: batch x accumulation x GPUs.
    assert rows * 2 * config.rows.branches == 4 * 2 * 32
  else:
    assert rows == 4 * 4 * 8


@pytest.mark.parametrize(
  ("row", "mode"), [("direct", "direct"), ("cot", "cot"), ("visual_thought", "plugin")]
)
def test_a_hosted_row_sends_the_papers_settings(mvot, server, fixtures, tmp_path, row, mode):
  flags = {"base_url": server.url, "data": fixtures / "v1/maze", "out": tmp_path}
  assert f"maze, {mode}," in mvot("hosted", flagfile=TABLE_2 / f"gpt4o_{row}.flags", **flags)
  (sent,) = server.requests
  assert (sent["model"], sent["temperature"], sent["max_tokens"]) == ("gpt-4o", 0, 800)


@pytest.mark.parametrize(
  "text",
  [
    "--task=maze\n--out=мои runs\n--broad\n",
    "\ufeff--task=maze\r\n\r\n  # A note.\r\n--out=мои runs  \r\n--broad=TRUE",
    "--task maze \\\n  --out='мои runs' \\\n  --broad",
  ],
)
def test_flag_files_as_they_are_saved(tmp_path, text):
  (tmp_path / "flags").write_bytes(text.encode())
  job = parse(commands.GenerateJob, ["--count=1", f"--flagfile={tmp_path}/flags", "--count=5"])
  assert job == commands.GenerateJob(task="maze", out="мои runs", broad=True, count=5)


def test_a_job_takes_lists_and_refuses_other_types():
  assert (
    commands.SolveJob(model="m", actions=["Go left.", "Why not?"]).actions == "Go left. Why not?"
  )
  assert commands.RunJob(sizes=[3, 4], learning_rate=1).sizes == "3,4"
  for steps in (1e3, "5"):
    with pytest.raises(ValueError, match="steps must be of type int"):
      commands.RunJob(steps=steps)


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_each_command_is_a_call_and_its_help_is_short_and_its_own(capsys, command):
  kind = getattr(commands, f"{command.title().replace(' ', '')}Job")
  assert getattr(commands, command.replace(" ", "_")).__annotations__["job"] is kind
  with pytest.raises(SystemExit, match="0"):
    cli.main([*command.split(), "--help"])
  lines = capsys.readouterr().out.splitlines()
  listed = {
    word[2:].partition("=")[0] for line in lines[1:] for word in line.split()[:1] if word[0] == "-"
  }
  assert len(lines) <= 30
  assert listed - {"helpfull"} <= {field.name for field in dataclasses.fields(kind)}


def test_a_folder_is_held_until_its_run_dies(mvot, mvot_error, tmp_path):
  code = f"""
from etils import epath
from mvot_jax.io.outputs import lock_folder
with lock_folder(epath.Path({str(tmp_path)!r})):
  print(flush=True)
  input()
"""
  pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
  with subprocess.Popen([sys.executable, "-c", code], **pipes) as holder:
    holder.stdout.readline()
    for command, flags in {"generate": {"count": 3}, "train": {}}.items():
      assert "another run is writing" in mvot_error(command, task="maze", out=tmp_path, **flags)
    assert [path.name for path in tmp_path.iterdir()] == [".mvot.lock"]
    holder.kill()
  mvot("generate", task="maze", count=3, out=tmp_path)
  assert not (tmp_path / ".mvot.lock").exists()


class Bucket(MemoryFileSystem):
  """Stands in for gcsfs: it has no empty folders, and cannot append."""

  store = {}  # noqa: RUF012
  pseudo_dirs = [""]  # noqa: RUF012

  @classmethod
  def _strip_protocol(cls, path):
    return super()._strip_protocol(str(path).removeprefix("gs://"))

  def mkdir(self, path, create_parents=True, **kwargs):
    pass

  def _open(self, path, mode="rb", **kwargs):
    assert "a" not in mode
    return super()._open(path, mode, **kwargs)


@pytest.fixture
def bucket(monkeypatch):
  files = Bucket()
  monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", lambda name: files)
  monkeypatch.setattr(outputs, "_HEARTBEAT_SECONDS", 0.01)
  yield files
  Bucket.store.clear()


def test_commands_write_to_a_bucket_and_read_from_it(mvot, mvot_error, bucket, fixtures):
  mvot("generate", task="frozenlake", count=10, out="gs://b/data")
  mvot("convert", model=fixtures / "v1/model", out="gs://b/model")
  flags = {"model": "gs://b/model", "image": "gs://b/data/pictures/test-0.png"}
  problem = json.loads(bucket.cat("gs://b/data/test.jsonl"))
  printed = mvot("solve", actions=",".join(problem["actions"]), out="gs://b/trace", **flags)
  assert printed.endswith(f"The answer is {problem['answer']}.\n")
  assert Image.open(io.BytesIO(bucket.cat("gs://b/trace/trace.gif"))).n_frames > 1
  assert "holds another run" in mvot_error("generate", task="maze", out="gs://b/data")
  assert not bucket.glob("gs://b/**/*.lease")


def test_a_bucket_is_held_while_its_lease_is_renewed(bucket, monkeypatch):
  folder = epath.Path("gs://b/run")
  lease = folder / ".mvot.lock.lease"
  lease.write_text("of a run that died")

  def wait_for_a_beat(_):
    before = lease.read_text()
    while lease.read_text() in (before, ""):
      pass

  with outputs.lock_folder(folder), monkeypatch.context() as patch:
    patch.setattr(outputs, "time", types.SimpleNamespace(sleep=wait_for_a_beat))
    with (
      pytest.raises(FileExistsError, match="another run is writing"),
      contextlib.ExitStack() as s,
    ):
      s.enter_context(outputs.lock_folder(folder))
  assert not lease.exists()
  monkeypatch.setattr(outputs, "_HEARTBEAT_SECONDS", 1)
  with pytest.raises(OSError, match="another run took over"), outputs.lock_folder(folder):
    lease.write_text("another's")
  assert lease.exists()
