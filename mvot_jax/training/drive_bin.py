"""Google Drive keeps a deleted file in its bin for 30 days, at full size. So we empty it first."""

import os

from etils import epath

from mvot_jax.io import files

_SET_ASIDE = "discarded"
_ROOTS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives", ".shortcut-targets-by-id"}
_UNFINISHED = "*.orbax-checkpoint-tmp*"


class DriveBin:
  """Of one folder of checkpoints. It does nothing off Drive, where a file may have hard links."""

  def __init__(self, folder: epath.Path):
    self._folder = folder
    is_on_drive = _ROOTS & {*epath.Path(os.path.realpath(folder)).parts}
    # Orbax's `todelete_subdir`: it moves old checkpoints there, and leaves them to us.
    self.subfolder = _SET_ASIDE if is_on_drive and not files.is_remote(folder) else None

  def discard(self) -> None:
    """Removes old checkpoints, and any that a killed run left unfinished. Never during a write."""
    if not self.subfolder:
      return
    for old in [*files.glob(self._folder, _UNFINISHED), *files.glob(self._folder, self.subfolder)]:
      for parent, _, names in os.walk(old):
        for name in names:
          epath.Path(parent, name).write_bytes(b"")
      old.rmtree()
