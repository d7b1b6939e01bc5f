import numpy as np
import pytest
import transformers

import mvot_jax


@pytest.mark.parametrize(("layout", "adapter"), [("native", None), ("hub", "lora")])
def test_transformers_reproduces_our_logits(
  mvot, chameleon, peer_logits, tmp_path, layout, adapter
):
  flags = {"adapter": chameleon / adapter} if adapter else {}
  mvot("convert", model=chameleon / layout, to="hf", out=tmp_path, **flags)
  expected = np.load(chameleon / (adapter or "hub") / "expected.npz")
  ids = expected["input_ids"]
  np.testing.assert_allclose(peer_logits(tmp_path, ids), expected["logits"], atol=1e-4)
  again = mvot_jax.load(tmp_path)
  np.testing.assert_allclose(again.logits(ids), expected["logits"], atol=1e-4)
  assert again.image_tokenizer.recipe == ("meta" if layout == "native" else "hf")
  ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, chameleon / "hub"))
  assert ours.get_vocab() == theirs.get_vocab()
  assert ours("Go<image>").input_ids == [0, *again.processor.text.encode("Go"), 139]


def test_a_small_model_exports_too(mvot, mvot_error, fixtures, lake_model, peer_logits, tmp_path):
  mvot("convert", model=fixtures / "v1/model", to="hf", out=tmp_path)
  ids = np.random.default_rng(0).integers(50, size=(1, 30))
  np.testing.assert_allclose(peer_logits(tmp_path, ids), lake_model.logits(ids), atol=1e-4)
  np.testing.assert_array_equal(mvot_jax.load(tmp_path).logits(ids), lake_model.logits(ids))
  assert "holds another run" in mvot_error("convert", model=fixtures / "v1/model", out=tmp_path)
