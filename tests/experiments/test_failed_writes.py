import errno
import os
import pathlib
import types

import pytest
from etils import epath

from mvot_jax.experiments import cli
from mvot_jax.io import files

FULL = "/dev/full"  # Every write to it finds no space.


def append(path):
  with open(path, "a") as file:
    file.write("x")


@pytest.mark.skipif(not os.path.exists(FULL), reason="this system has no full device")
@pytest.mark.parametrize(
  "write",
  [lambda x: epath.Path(x).write_bytes(b"x"), lambda x: pathlib.Path(x).write_text("x"), append],
)
def test_a_write_that_fails_names_its_file(write):
  with pytest.raises(OSError, match="No space") as caught:
    write(FULL)
  status, message = cli.explain_error(caught.value, None)
  assert status == 1 and message.startswith(f"error: {FULL}: ")


def test_a_librarys_failed_write_names_the_runs_folder():
  error, job = RuntimeError(os.strerror(errno.EFBIG)), types.SimpleNamespace(out="runs/a")
  assert cli.explain_error(error, job) == (1, "error: runs/a: File too large")


def test_a_failed_write_leaves_the_old_file_and_no_part_of_the_new(tmp_path, monkeypatch):
  def cut_short(path, text):
    path.write_bytes(text[:1].encode())
    raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))

  files.write_json(path := epath.Path(tmp_path / "a.json"), 1)
  monkeypatch.setattr(type(path), "write_text", cut_short)
  with pytest.raises(OSError, match=r"File too large: '.*a\.json'"):
    files.write_json(path, 22)
  assert [file.read_text() for file in tmp_path.iterdir()] == ["1\n"]
