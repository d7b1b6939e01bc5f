"""A model's card, and its upload to a stand-in for the hub on this machine."""

import base64
import dataclasses
import http.server
import json
import threading

import huggingface_hub
import pytest

import mvot_jax
from mvot_jax.checkpoints.data_record import DataRecord, DataSource

SCORES = {"count": 50, "accuracy": 0.9, "accuracy_interval": [0.786, 0.957], "mode": "closed-loop"}
SCORES |= {"majority_class_accuracy": 0.4, "sampling": {"temperature": 2}}


@pytest.fixture(scope="module")
def model():
  return mvot_jax.load("frozenlake-small")


@pytest.fixture
def hub(monkeypatch):
  """Returns the repositories of a local server, each as whether it is private, and its files."""
  repos = {}

  class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, record):
      self.send_response(200)
      self.send_header("Content-Length", str(len(body := json.dumps(record).encode())))
      self.end_headers()
      self.wfile.write(body)

    def do_GET(self):
      name = "/".join(self.path.partition("?")[0].split("/")[3:5])
      is_private, files = repos[name]
      if "/tree/" in self.path:
        self.reply([{"type": "file", "path": x, "size": 1, "oid": "0"} for x in files])
      else:
        self.reply(
          {"id": name, "private": is_private, "siblings": [{"rfilename": x} for x in files]}
        )

    def do_POST(self):
      body = self.rfile.read(int(self.headers["Content-Length"]))
      lines = list(map(json.loads, body.splitlines()))
      name = "/".join(self.path.split("/")[3:5])
      if self.path.endswith("/repos/create"):
        name = f"{lines[0]['organization']}/{lines[0]['name']}"
        is_private = lines[0].get("private", lines[0].get("visibility") == "private")
        repos.setdefault(name, (is_private, {}))
        self.reply({"url": f"{address}/{name}"})
      elif "/preupload/" in self.path:
        mode = {"uploadMode": "regular", "shouldIgnore": False}
        self.reply({"files": [{"path": x["path"], **mode} for x in lines[0]["files"]]})
      elif "/commit/" in self.path:
        for line in (line for line in lines if line["key"] == "deletedFile"):
          del repos[name][1][line["value"]["path"]]
        sent = (line["value"] for line in lines if line["key"] == "file")
        repos[name][1].update({x["path"]: base64.b64decode(x["content"]) for x in sent})
        self.reply({"commitUrl": f"{address}/{name}/commit/1", "commitOid": "1"})
      else:
        self.reply({})  # The card's header is valid.

    def log_message(self, *_):
      pass

  with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    address = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    yield repos
    server.shutdown()


def test_a_saved_model_has_a_card_that_leaves_a_users_readme_alone(model, tmp_path):
  fresh = DataSource(task="frozenlake", kind="fresh")
  odd = DataSource(task="frozenlake", kind="listed", name="<b>`a` | b\n# c")
  dataclasses.replace(model, data_record=DataRecord((odd, fresh)), priors=("window",)).save(
    tmp_path
  )
  card = huggingface_hub.ModelCard.load(path := tmp_path / "README.md")
  assert card.data.library_name == "mvot-jax" and str(tmp_path) not in card.text
  assert all(f"`{name}`" in card.text for name in ("frozenlake", "window"))
  assert "generated problems of `frozenlake`" in card.text and "`<b>'a' \\| b # c`" in card.text
  model.save(tmp_path)
  assert "<b>" not in path.read_text()
  path.write_text("My notes")
  model.save(tmp_path)
  assert path.read_text() == "My notes"


def test_an_upload_is_private_and_loads_again(model, hub, tmp_path):
  address = model.push_to_hub("me/lake", license="mit", scores=SCORES, token="hf_test")
  is_private, files = hub["me/lake"]
  assert is_private and address.endswith("/me/lake")
  for name, data in files.items():
    (tmp_path / name).write_bytes(data)
  assert mvot_jax.load(tmp_path).fingerprint == model.fingerprint
  card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
  assert card.data.license == "mit" and "mvot_jax.load('me/lake')" in card.text
  assert "90.0% right (78.6% to 95.7%) on 50 problems, closed-loop, temperature=2" in card.text
  files["adapter_config.json"] = b"{}"
  with pytest.raises(ValueError, match="has files"):
    model.push_to_hub("me/lake", token="hf_test")
  with pytest.raises(ValueError, match="what evaluate returned"):
    model.push_to_hub("me/lake", scores={"accuracy": 0.9}, token="hf_test")
  model.push_to_hub("me/lake", replace=True, token="hf_test")
  assert "mvot.json" in files and "adapter_config.json" not in files


def test_nothing_goes_to_a_public_repository_unasked_nor_names_a_local_base(model, hub_model, hub):
  hub["me/open"] = False, {}
  with pytest.raises(ValueError, match="exists and is public"):
    model.push_to_hub("me/open", token="hf_test")
  with pytest.raises(ValueError, match="others cannot open"):
    hub_model.with_lora(2).push_to_hub("me/tuned", token="hf_test")
  assert hub == {"me/open": (False, {})}
  model.push_to_hub("me/open", private=False, token="hf_test")
  assert "mvot.json" in hub["me/open"][1]
