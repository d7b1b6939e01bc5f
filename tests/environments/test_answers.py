"""The one reader of answers, on replies of datasets and of hosted models."""

import pytest

from mvot_jax.environments import answers
from mvot_jax.experiments.hosted.parsing import parse_answer, parse_plan


@pytest.mark.parametrize(
  ("reply", "answer"),
  [
    ("Answer: 42\nHope this helps!", "42"),
    ("The answer is 3.5", "3.5"),
    ("So the answer is 7. Let me know if you want more.", "7"),
    ("The answer is blue.\n\nI hope that helps.", "blue"),
    ("Answer: U.S.", "U.S."),
    ("Answer: Dr. J. K. Smith.", "Dr. J. K. Smith"),
    ("The answer is George W. Bush.", "George W. Bush"),
    ("The answer is:\n\n**B**", "B"),
    ("**The answer is 4.**", "4"),
    ("**Answer: 4**.", "4"),
    ("**Answer**: *a cat*", "a cat"),
    ("## Final Answer\n$x^2$", "x^2"),
    ("Answer: C*", "C*"),
    ("Answer: 2*3*4", "2*3*4"),
    ("Answer: -4", "-4"),
    ("The answer is $a$ or $b$.", "$a$ or $b$"),
    ("The answer is 1, 2, 3...", "1, 2, 3..."),
    ("The answer is B because the walker falls.", "B"),
    ("The answer is B. The walker falls.", "B"),
    ("Answer: B\nExplanation: the walker falls.", "B"),
    ("Answer: The cat sat on the mat. It was tired.", "The cat sat on the mat. It was tired"),
    ("The answer is 3. No, the answer is 4.", "4"),
    ("The answer is 4. The answer is not 5.", "4"),
    ("The answer is nothing.", "nothing"),
    (r"The answer is $\boxed{12}$.", "12"),
    ("2 + 2 is\n\\[ \\boxed{4} \\]\nas we saw.", "4"),
    (r"So \boxed{\frac{1}{2^{n}}}", r"\frac{1}{2^{n}}"),
    (r"So \boxed{\{1, 2\}}", r"\{1, 2\}"),
    (r"\boxed{\text{Paris}}", "Paris"),
    (r"\boxed{\text{a} + \text{b}}", r"\text{a} + \text{b}"),
    (r"Not \boxed{3}, but \boxed{4}.", "4"),
    (r"The roots are $\boxed{2}$ and $\boxed{3}$.", "2 and 3"),
    (r"<ANSWER> One. Two </ANSWER> or \boxed{4}", "One. Two"),
    (r"<answer>\boxed{4}</answer>", "4"),
    ("The answer isn't 4, it is 5.", None),
    ("The answer isn\u2019t 4, it is 5.", None),
    ("The answer is not 4, it is 5.", None),
    ("The answer is 4. Wait, it is 5.", None),
    ("I don't think the answer is 4.", None),
    ("If the answer is 4, then x is 2.", None),
    ("Your answer is correct.", None),
    ("To answer: we add 2 and 2 to get 4", None),
    ("The answer is as follows:\nAdd them.", None),
    ("Answer:\n1. Add.\n2. Halve.", None),
    ('{"answer": 4, "unit": "cups"}', None),
    (r"It is \boxed{4", None),
  ],
)
def test_a_free_answer(reply, answer):
  assert answers.read_free_answer(reply) == answer


@pytest.mark.parametrize(
  ("reply", "letter"),
  [
    ("The answer isn't A.", None),
    ("I don't think the answer is A.", None),
    ("The answer is B. If the answer is A, the walker has not moved.", "B"),
    ("To answer: A walker must move.", None),
    (r"\boxed{\text{\textbf{C}}}", "C"),
  ],
)
def test_a_hosted_models_letter_is_found_by_the_same_rules(reply, letter):
  assert parse_answer(reply) == letter


def test_a_hosted_models_plan_is_found_by_the_same_rules():
  known = ["up", "left"]
  assert parse_plan("The plan is up, left. \nMy plan isn't left.", known) == "up, left"
  assert parse_plan("So \\boxed{left}.\nThe plan is short.", known) == "left"


@pytest.mark.parametrize("scrap", ["answer: ", " ", "\n", "<answer>", "\\boxed{", "{", ". ", "*"])
def test_a_reply_of_very_many_scraps_is_read(scrap):
  """In quadratic time this would not end."""
  reply = "Answer: " + scrap * (400_000 // len(scrap)) + "\nx\n<answer>B</answer>"
  assert answers.read_free_answer(reply) == "B"
  assert answers.read_free_answer(reply.removesuffix("</answer>")) != "B"
