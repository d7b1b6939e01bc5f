"""What counts as the same run: the user's code, the optimizer and the episodes."""

import dataclasses
import json
import os
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import optax
import pytest
from etils import epath

import mvot_jax
from mvot_jax import Episode, Image, Text
from mvot_jax.io import plugins
from mvot_jax.training import provenance
from mvot_jax.training.config import OptimizerConfig
from mvot_jax.training.fingerprints import Fingerprinter
from mvot_jax.training.provenance import Provenance
from mvot_jax.training.stepper import make_optimizer

CODE = '''
import argparse, dataclasses, functools, os, pathlib, re
import jax, numpy as np

GAMMA, TABLE, WORDS, PATTERN = 2.0, np.arange(3), {"up", "down", "left"}, re.compile("a+")
MANY, HERE = list(range(100)), os.path.dirname(__file__)
args, config = argparse.Namespace(clip=0.2, steps=100), {"kl": 0.1, "epochs": 5}
calls, cache = 0, {}
RULES, NAMES = f"{HERE}/rules.json", pathlib.Path(HERE) / "names.txt"

def unused():
  return "unused"

@jax.jit
def helper(x, scale=1.5):
  return x * scale

class Base:
  offset = 7
  @property
  def bonus(self):
    return 11

@dataclasses.dataclass
class Judge(Base):
  strictness: float
  def __call__(self, x):
    return self.strictness + self.offset + self.bonus

def made(weight):
  return lambda x: weight * x

judge, weighted, bound = Judge(0.5), made(3), functools.partial(max, 13)

def reward(problem, trace):
  """A docstring."""
  global calls
  calls += 1
  cache[problem] = HERE, RULES, NAMES, dict(least=0)
  values = [helper(x) ** GAMMA + TABLE[0] + MANY[x] for x in (1, 2) if trace in {"a", "b", "c"}]
  if trace in WORDS or PATTERN.match(trace):
    return -1.0
  return judge(values) + weighted(args.clip) + bound(config["kl"])
'''


def reward_of(code, file="/home/a/own.py"):
  names = {"__name__": "__main__", "__file__": file}
  exec(compile(code, file, "exec"), names)
  return names["reward"]


def resume(folder, before, now, name="reward", **options):
  Provenance(epath.Path(folder), {name: before}).write()
  Provenance(epath.Path(folder), {name: now}, **options).check()


@pytest.mark.parametrize(
  ("old", "new", "cause"),
  [
    ("return -1.0", "return -2.0", r"its reward has changed\)"),
    ("WORDS or", "WORDS and", "its reward has changed"),
    ("helper(x) **", "helper(x) *", "its reward has changed"),
    ("= 2.0,", "= 3.0,", "GAMMA was 2.0, and is 3.0"),
    ("arange(3)", "arange(1, 4)", "in TABLE"),
    ('"left"', '"right"', "in WORDS"),
    ('"a+"', '"a*"', "in PATTERN"),
    ("range(100)", "range(1, 101)", "in MANY"),
    ("clip=0.2", "clip=0.3", "clip was 0.2"),
    ('"kl": 0.1', '"kl": 0.2', "kl was 0.1"),
    ("x * scale", "x / scale", "in helper"),
    ("scale=1.5", "scale=2.5", "scale was 1.5, and is 2.5"),
    ("offset = 7", "offset = 8", "offset was 7"),
    ("return 11", "return 12", "in bonus"),
    ("Judge(0.5)", "Judge(0.6)", "strictness was 0.5"),
    ("made(3)", "made(4)", "weight was 3"),
    ("max, 13", "max, 14", "was 13"),
    ("max, 13", "min, 13", "in bound"),
    ("least=0", "most=0", "its reward has changed"),
    ("rules.json", "other.json", "in RULES"),
    ("names.txt", "other.txt", "in NAMES"),
  ],
)
def test_an_edit_to_anything_that_the_code_reaches_is_refused(tmp_path, old, new, cause):
  assert CODE.count(old) == 1
  before, now = reward_of(CODE), reward_of(CODE.replace(old, new))
  with pytest.raises(FileExistsError, match=cause):
    resume(tmp_path, before, now)
  resume(tmp_path, before, now, accept_changes=True)


@pytest.mark.parametrize(
  ("old", "new"),
  [
    ("A docstring.", "Another."),
    ("  calls += 1\n", "  # A comment.\n\n  calls += 1\n"),
    ("judge(values) +", "judge(\n  values\n) +"),
    ('return "unused"', "return 0"),
    ("steps=100", "steps=200"),
    ('"epochs": 5', '"epochs": 6'),
    ("calls, cache = 0,", "calls, cache = 9,"),
    ("\n", "\r\n"),
  ],
)
def test_a_moved_file_and_an_edit_that_changes_nothing_resume(tmp_path, old, new):
  assert old in CODE
  resume(tmp_path, reward_of(CODE), reward_of(CODE.replace(old, new), "/mnt/b/moved.py"))


def test_a_mapped_array_counts_but_is_not_read_into_memory(tmp_path):
  array = np.memmap(tmp_path / "tokens.bin", np.uint8, "w+", shape=(2**12, 2**12))
  tracemalloc.start()
  before = Fingerprinter().take("episodes", array)
  _, peak = tracemalloc.get_traced_memory()
  tracemalloc.stop()
  array[7] = 1
  assert peak < array.nbytes / 100 and Fingerprinter().take("episodes", array) != before


def test_a_fingerprint_gives_no_text_away():
  found = Fingerprinter().take("reward", reward_of(CODE + "HERE = 'a secret'"))
  assert "reward.HERE" in found and "secret" not in json.dumps(found)


@pytest.mark.slow
def test_another_process_with_another_hash_seed_resumes(tmp_path):
  Provenance(epath.Path(tmp_path), {"reward": reward_of(CODE), "optimizer": muon()}).write()
  check = """
from etils import epath
from mvot_jax.training import config, provenance, stepper
muon = stepper.make_optimizer(config.OptimizerConfig(), 100)
provenance.Provenance(epath.Path("."), {"reward": reward, "optimizer": muon}).check()
"""
  (tmp_path / "script.py").write_text(CODE + check)
  environment = os.environ | {"PYTHONHASHSEED": "1"}
  subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, check=True)


def test_what_the_run_itself_changes_does_not_count(tmp_path):
  folder, reward = epath.Path(tmp_path), reward_of(CODE)
  first = Provenance(folder, {"reward": reward})
  reward("a problem", "up")
  first.write()
  for again in (reward, reward_of(CODE)):  # A notebook's cell, and then a new process.
    later = Provenance(folder, {"reward": again})
    later.check()
    later.write()


def test_nothing_is_refused_before_the_first_checkpoint(tmp_path):
  Provenance(epath.Path(tmp_path), {"loss": lambda: 1 / 0}).write()
  Provenance(epath.Path(tmp_path), {"loss": lambda: 1}).check(steps_done=0)


def muon(steps=100):
  return make_optimizer(OptimizerConfig(), steps)


OPTIMIZERS = {
  "adamw": lambda: optax.adamw(1e-3),
  "rate": lambda: optax.adamw(1e-2),
  "lamb": lambda: optax.lamb(1e-3),
  "adam": lambda: optax.adam(1e-3),
  "nesterov": lambda: optax.adamw(1e-3, nesterov=True),
  "b2": lambda: optax.adamw(1e-3, b2=0.99),
  "decay": lambda: optax.adamw(1e-3, weight_decay=0.1),
  "mask": lambda: optax.adamw(1e-3, mask=lambda params: params),
  "cosine": lambda: optax.adamw(optax.cosine_decay_schedule(1e-3, 100)),
  "longer": lambda: optax.adamw(optax.cosine_decay_schedule(1e-3, 200)),
  "linear": lambda: optax.adamw(optax.linear_schedule(1e-3, 0, 100)),
  "own": lambda: optax.adamw(lambda step: 1e-3 / (1 + step)),
  "own, edited": lambda: optax.adamw(lambda step: 1e-3 / (2 + step)),
  "clipped": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)),
  "clipped more": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-3)),
  "injected": lambda: optax.inject_hyperparams(optax.adamw)(1e-3),
  "injected rate": lambda: optax.inject_hyperparams(optax.adamw)(1e-2),
  "injected lamb": lambda: optax.inject_hyperparams(optax.lamb)(1e-3),
  "accumulated": lambda: optax.MultiSteps(optax.adamw(1e-3), 2),
  "accumulated more": lambda: optax.MultiSteps(optax.adamw(1e-3), 4),
  "accumulated rate": lambda: optax.MultiSteps(optax.adamw(1e-2), 2),
  "muon": muon,
  "muon, longer": lambda: muon(200),
}


def test_every_optimizer_matches_itself_and_no_other():
  first, second = (
    {name: Fingerprinter().take("optimizer", make()) for name, make in OPTIMIZERS.items()}
    for _ in range(2)
  )
  alike = [
    (a, b) for a in first for b in second if not provenance.changed_paths(first[a], second[b])
  ]
  assert alike == [(name, name) for name in OPTIMIZERS]


def test_a_stored_provenance_holds_a_run_to_its_rate(fixtures):
  folder = epath.Path(fixtures / "v1/provenance")
  Provenance(folder, {"optimizer": optax.adamw(1e-3)}).check()
  with pytest.raises(FileExistsError, match=r"step_size was -0\.001, and is -0\.01"):
    Provenance(folder, {"optimizer": optax.adamw(1e-2)}).check()


def test_other_versions_still_compare_what_does_not_depend_on_them(tmp_path):
  def resumed(optimizer, code):
    Provenance(epath.Path(tmp_path), {"optimizer": optimizer, "reward": reward_of(code)}).check()

  Provenance(epath.Path(tmp_path), {"optimizer": optax.adamw(1), "reward": reward_of(CODE)}).write()
  record = json.loads((path := tmp_path / provenance.FILE).read_text())
  record["versions"]["optax"] = "0.1"
  record["parts"] |= {x: "library #0" for x, entry in record["parts"].items() if "library" in entry}
  path.write_text(json.dumps(record))
  resumed(optax.adamw(1), CODE)
  for changed in ((optax.adamw(2), CODE), (optax.adamw(1), CODE.replace("-1.0", "-2.0"))):
    with pytest.raises(FileExistsError):
      resumed(*changed)


def test_our_losses_are_known_by_their_settings(lake_model, tmp_path):
  def wrapped(**settings):
    paper = mvot_jax.mvot_loss(lake_model, **settings)
    return lambda model, batch: paper(model, batch)

  for make, name in ((wrapped, "label_smoothing"), (grpo_loss_of(lake_model), "clip")):
    resume(tmp_path, make(), make(), "loss")
    with pytest.raises(FileExistsError, match="its loss has changed"):
      resume(tmp_path, make(), make(**{name: 0.1}), "loss")


def test_a_bound_reference_model_counts(lake_model, tmp_path):
  other = jax.tree.map(lambda x: np.asarray(x) + 1, lake_model)
  for before, now in ((lake_model, other), (lake_model.params, other.params)):
    with pytest.raises(FileExistsError, match="its loss has changed"):
      resume(tmp_path, *(jax.tree_util.Partial(episode, x) for x in (before, now)), "loss")


def grpo_loss_of(model):
  return lambda **settings: mvot_jax.grpo_loss(model, **settings)


def episode(number, shade=0):
  pixels = np.full((4, 4, 3), shade, np.uint8)
  return Episode([Text(f"Problem {number}."), Image(pixels), Text("A", generated=True)])


def fitted(folder, steps_done, *calls):
  """Makes the calls of `fit` that a new trainer on a folder with so many steps would."""
  kept = Provenance(epath.Path(folder), {})
  kept.check(steps_done)
  for source, steps in calls:
    kept.begin({"episodes": source}, steps_done, steps)
    steps_done = max(steps, steps_done)
  kept.write()


@pytest.mark.parametrize(
  "change",
  [
    lambda episodes: episodes[:-1],
    lambda episodes: episodes[::-1],
    lambda episodes: [*episodes[:-1], episode(-1)],
    lambda episodes: [*episodes[:-1], episode(len(episodes) - 1, shade=1)],
    lambda episodes: [each.with_extras(advantage=1) for each in episodes],
    lambda episodes: lambda step, model: episodes,
  ],
)
@pytest.mark.parametrize("count", [3, 50])
def test_other_episodes_are_refused(tmp_path, change, count):
  fitted(tmp_path, 0, (list(map(episode, range(count))), 10))
  fitted(tmp_path, 5, (episodes := list(map(episode, range(count))), 10))
  for steps_done in (5, 10):
    with pytest.raises(FileExistsError, match=r"its episodes have changed\)"):
      fitted(tmp_path, steps_done, (change(episodes), 10))


@pytest.mark.parametrize("steps_done", [5, 10, 15, 20])
def test_a_curriculum_resumes_at_any_stage(tmp_path, steps_done):
  easy, hard, other = ([episode(number)] for number in range(3))
  fitted(tmp_path, 0, (easy, 10), (hard, 20))
  if steps_done > 10:
    with pytest.raises(FileExistsError, match="its episodes have changed"):
      fitted(tmp_path, steps_done, (easy, 10), (other, 20))
  fitted(tmp_path, steps_done, (easy, 10), (hard, 20), (other, 30))


def test_other_problems_are_refused(tmp_path, lakes):
  resume(tmp_path, lakes[:2], [dataclasses.replace(lake) for lake in lakes[:2]], "problems")
  with pytest.raises(FileExistsError, match="its problems have changed"):
    resume(tmp_path, lakes[:2], lakes[1:3], "problems")


def test_one_process_imports_a_file_again_after_an_edit_or_a_move(tmp_path):
  path, moved = tmp_path / "edited_reward.py", tmp_path / "moved"
  for value in (1, 2):
    path.write_text(f"def reward(): return {value}")
    assert plugins.resolve(f"{path}:reward", "reward")() == value
  assert plugins.find(f"{path}:reward", "reward") is plugins.find(f"{path}:reward", "reward")
  moved.mkdir()
  assert plugins.resolve(f"{path.rename(moved / path.name)}:reward", "reward")() == 2
