"""Which recipe the flags of a run resolve to. Nothing here trains."""

import dataclasses

import pytest

from mvot_jax import commands
from mvot_jax.experiments import recipes, training_data
from mvot_jax.experiments.jobs import to_path
from mvot_jax.experiments.study import command as study
from mvot_jax.experiments.study.designs import Cell
from mvot_jax.io import files

PLAIN_STEPS = {"frozenlake": 2000, "maze": 9000, "minibehavior": 2500}


@pytest.fixture
def resolve(tmp_path):
  def resolved(task, **flags):
    spec = training_data.find_source(commands.RunJob(task=task, out=tmp_path, **flags), {}, "")
    config = recipes.resolve_config(spec.job, {spec.task.name: spec}, {})
    return config, dataclasses.replace(spec.job, **recipes.rare_problem_shares(spec, config, {}))

  return resolved


@pytest.mark.parametrize("task", PLAIN_STEPS)
def test_mvot_has_a_window_and_coupled_steps_by_default(resolve, task):
  config, job = resolve(task)
  assert (config.new_model.window, config.new_model.coupled_steps, config.inputs.number_steps) == (
    1,
    True,
    False,
  )
  assert config.supervised.paper_loss.scales_distances and config.loop.steps < PLAIN_STEPS[task]
  assert bool(job.unusual_share and job.restart_share) == (task == "minibehavior")


@pytest.mark.parametrize("task", PLAIN_STEPS)
@pytest.mark.parametrize(
  "flags",
  [
    {"preset": "plain"},
    {"window": 0},
    {"end_rows": False},
    {"lossy_codes": 64},
    {"heads": 8},
    {"width": 16, "heads": 2},
    {"method": "cot"},
    {"method": "interleaved"},
    {"image_tokenizer": "own.py:Tiles"},
    {"wording": "wording.json"},
  ],
  ids=str,
)
def test_one_flag_gives_the_plain_architecture_with_its_own_budget(resolve, task, flags):
  config, job = resolve(task, **flags)
  assert (config.new_model.window, config.new_model.coupled_steps, config.inputs.number_steps) == (
    0,
    False,
    True,
  )
  assert (config.loop.steps, config.rows.swap_first_frame) == (PLAIN_STEPS[task], 0)
  assert (job.unusual_share, job.restart_share) == (0, 0)


def test_the_plain_preset_never_comes_with_a_window(resolve):
  with pytest.raises(ValueError, match="--preset=plain has no window, but --window=1"):
    resolve("frozenlake", preset="plain", window=1)


def test_a_flag_changes_its_own_prior_and_no_other(resolve):
  usual, _ = resolve("minibehavior")
  config, job = resolve("minibehavior", aimed_heads=False, coupled_steps=False, restart_share=0.0)
  assert config == usual.with_flags(aimed_heads=False, coupled_steps=False)
  assert (job.unusual_share, job.restart_share) == (0.2, 0)


def test_the_recipe_leaves_out_what_other_flags_would_refuse(resolve):
  assert resolve("minibehavior", context="full")[0].rows.swap_first_frame == 0
  assert resolve("minibehavior", broad_share=1.0)[1].unusual_share == 0
  for flags in ({"epochs": 1.0}, {"sample_branches": False}):
    config, job = resolve("minibehavior", **flags)
    assert (config.new_model.window, job.unusual_share, job.restart_share) == (1, 0, 0)


def test_a_run_of_version_0_2_keeps_its_recipe_and_its_loss(resolve, tmp_path):
  record = {"format_version": 1, "settings": {"task": "minibehavior", "steps": 2500}}
  files.write_json(to_path(tmp_path / "train.settings.json"), record)
  (tmp_path / "checkpoints").mkdir()
  config, job = resolve("minibehavior")
  assert (
    config.new_model.window,
    config.loop.steps,
    config.supervised.paper_loss.raw_distances,
  ) == (0, 2500, True)
  assert (job.unusual_share, job.restart_share) == (0, 0)


def test_only_the_released_codes_preset_keeps_raw_distances():
  assert recipes.for_chameleon("anole-7b").supervised.paper_loss.scales_distances
  assert not recipes.for_chameleon("anole-7b-released").supervised.paper_loss.scales_distances


@pytest.mark.parametrize(
  ("begun", "scales"), [({}, True), ({"scales_distances": True}, True), ({"tokens": 0}, False)]
)
def test_the_cells_of_a_7b_study_share_the_loss_that_it_began_with(begun, scales):
  design = study.read_design(commands.StudyJob(preset="anole-7b", out="unused"), begun)
  job = commands.TrainJob(**design.train_flags(Cell("maze", "mvot", 0)), out="unused")
  assert (
    job.apply_to(recipes.for_chameleon(job.preset)).supervised.paper_loss.scales_distances == scales
  )
