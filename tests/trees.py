"""A check of the prefix tree against plain sequences, for any kind of window."""

import numpy as np

from mvot_jax.sequences.rows import make_row


def assert_tree_matches_sequences(model, problems):
  episodes = list(map(model.episode, problems))
  batch = model.pack(episodes)
  logits, counts = model.map_logits(lambda x, _: x, batch), batch.weights + batch.marker_weights > 0
  paths = [
    ([*row.trunk[: branch.fork], *branch.stem, *leaf.inputs], leaf.weights)
    for row in (make_row(model.processor, episode) for episode in episodes)
    for branch in row.branches
    for leaf in (branch.words, branch.frame)
    if leaf.tokens
  ]
  length = max(100, *(len(ids) for ids, _ in paths))
  plain = np.asarray(model.logits([ids + [0] * (length - len(ids)) for ids, _ in paths]))
  wanted = [
    x[: len(ids)][-len(w) :][np.array(w) > 0] for x, (ids, w) in zip(plain, paths, strict=True)
  ]
  np.testing.assert_allclose(logits[counts], np.concatenate(wanted), atol=2e-4)
