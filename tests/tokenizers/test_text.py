import pytest

from mvot_jax.tokenizers.text import PieceTokenizer, learn_pieces


def test_known_sentences_are_one_token_and_others_are_spelled_out():
  tokenizer = PieceTokenizer(learn_pieces(["1. Go up. 11. Go (left)? Done.\n"]), first_id=7)
  assert len(tokenizer.encode("11. Go up. 1. Go (left)? ")) == 4
  assert tokenizer.decode(tokenizer.encode("Go up. Go Done.\n")) == "Go up. Go Done.\n"
  with pytest.raises(ValueError, match="'z' was not in"):
    tokenizer.encode("Go z")
