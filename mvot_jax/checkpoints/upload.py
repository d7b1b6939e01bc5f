"""Uploading a model, with its card, to the Hugging Face hub."""

import os
import tempfile
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax.checkpoints import folders, store
from mvot_jax.io import files


def push_to_hub(
  model: store.Contents,
  repo_id: str,
  private: bool,
  replace: bool,
  license: str,
  scores: Mapping[str, Any] | None,
  token: str | None,
) -> str:
  """Saves a model in a temporary folder, uploads that in one commit, and returns its address."""
  import huggingface_hub

  if not folders.is_hub_id(repo_id):
    raise ValueError(f"a repository is named as owner/model; got {repo_id!r:.60}")
  with tempfile.TemporaryDirectory() as name:
    store.write(model, folder := epath.Path(name))
    index = store.read_index(folder)
    for path in (store.base_of(folder, index), index.get("vqgan") or ""):
      if os.path.isabs(path) or "://" in path:
        raise ValueError(
          f"this model needs {path}, which others cannot open; load its base by a hub id, or "
          "merge the two with mvot convert"
        )
    with files.record_errors_at("scores must be what evaluate returned"):
      store.write_card(folder, index, name=repo_id, license=license, scores=scores)
    hub = huggingface_hub.HfApi(token=token)
    address = hub.create_repo(repo_id, private=private, exist_ok=True)
    found = hub.model_info(repo_id)
    if not replace and {file.rfilename for file in found.siblings or ()} - {".gitattributes"}:
      raise ValueError(f"{repo_id} has files; to replace all of them, give replace=True")
    if private and not found.private:
      raise ValueError(
        f"{repo_id} exists and is public; to upload all the same, give private=False"
      )
    hub.upload_folder(repo_id=repo_id, folder_path=name, delete_patterns="*" if replace else None)
  return str(address)
