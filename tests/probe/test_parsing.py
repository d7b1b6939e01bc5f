import pytest

from mvot_jax.experiments.hosted.parsing import parse_number, parse_state
from mvot_jax.experiments.probe.report import holm_adjust, mcnemar_p_value

MIRA = {"agent": "Mira", "quantity": 9, "entity": "cups", "attribute": "", "unit": ""}


@pytest.mark.parametrize(
  "reply",
  [
    '{"agent": "Mira", "quantity": 9, "entity": "cups", "attribute": "", "unit": ""}',
    'Sure!\n```json\n{\n "agent": "Mira",\n "quantity": "9",\n "entity": "cups"\n}\n```\nDone: 4.',
    "{'entity': 'cups', 'Quantity': 9.0, 'agent': 'Mira', 'unit': None,}",
    '{agent: Mira, quantity: 9 cups, entity: "cups", attribute: null}',
    '{"agent": "Mira", "quantity": 9, // 13 - 4\n "entity": "cups"}',
    '{"agent": "Mira", "quantity": 13 - 4 = 9, "entity": "cups"}',
    "{“agent”: “Mira”, “quantity”: 9, “entity”: “cups”}",
    r'"{\"agent\": \"Mira\", \"quantity\": 9, \"entity\": \"cups\"}"',
    '{"state": {"agent": "Mira", "quantity": 9, "entity": "cups", "story": "smuggled"}}',
    'Was {"agent": "Mira", "quantity": 13}, is {"agent": "Mira", "quantity": 9, "entity": "cups"}',
    '{"agent": {"name": "Mira"}, "quantity": 9, "entity": "cups", "attribute": {}, "unit": []}',
    '{"agent": "Mira", "quantity": 9, "entity": "cups", "event": {"agent": "Mira", "quantity": 4}}',
    '{"agent": "Mira", "quantity": 9, // was quantity: 13\n "entity": "cups"}',
    '{"agent": "Mira", "quantity": 9, "entity": "cups", "unit": "Olu gave Mira 4 cups."}',
    '[{"agent": "Mira", "quantity": 9, "entity": "cups"}, {"agent": "Olu", "quantity": 4}]',
    '<think>{"quantity": 1}</think>{"agent": "Mira", "quantity": 9, "entity": "cups"} {done}',
    '[THINK]{"quantity": 1}[/THINK]{"agent": "Mira", "quantity": **9**, "entity": "cups"}',
    r'\[ \boxed{\{\text{"agent"}: \text{"Mira"}, "quantity": \mathbf{9}, "entity": "cups"\}} \]',
  ],
)
def test_states_as_models_write_them(reply):
  assert parse_state(reply, "Mira") == MIRA


@pytest.mark.parametrize(
  "reply",
  [
    "Mira has 9 cups.",
    '{"agent": "Mira", "quantity": "nine"}',
    '{"agent": "Mira", "quantity": 13 - 4}',
    '{"agent": "Mira", "quantity": "__import__(\'os\').getpid()"}',
    '{"agent": "Mira", "quantity": true}',
    '{"agent": "Mira", "quantity": NaN}',
    '{"agent": "Mira", "quantity": 13} becomes {"agent": "Mira", "quantity": 1',
    '<think>{"agent": "Mira", "quantity": 9}',
  ],
)
def test_replies_with_no_state(reply):
  assert parse_state(reply, "Mira") is None


def test_an_update_need_not_name_the_agent_again():
  reply = 'Now: {"agent": "Mira", "quantity": 9} Updated: {"quantity": 5}'
  assert parse_state(reply, "Mira")["quantity"] == 5


def test_negative_and_large_quantities_are_wrong_and_not_unparseable():
  replies = [
    '{"quantity": -3}',
    "{quantity: \u22123}",
    '{"quantity": "1,200"}',
    '{"quantity": 4.5}',
  ]
  assert [parse_state(reply)["quantity"] for reply in replies] == [-3, -3, 1200, 4.5]


@pytest.mark.parametrize(
  ("reply", "number"),
  [
    ("9 - 4 + 7 = 12. Mira has 12 cups.", 12),
    (r"$\boxed{12}$ after 2 transfers", 12),
    ("The answer is **12**, after 2 transfers.", 12),
    ("Answer: 9 - 4 = 5", 5),
    (r"\boxed{9 - 4 + 7 = 12}", 12),
    (r"\boxed{\text{12 cups}} of 20", 12),
    ("Answer: 9 cups \u2212 4 cups + 7 cups = 12 cups", 12),
    ("To find the answer: 1. Mira starts with 9. 2. So Mira has 12 cups.", 12),
    ("The answer is 15? No, wait. Mira has 12 cups.", 12),
    ("The answer is:\n\n12 cups, after 2 transfers", 12),
    ("That leaves 9-4", 4),
    ("She is at -3.", -3),
    (r"\boxed{\text{\textbf{12}}} after 2", 12),
    (r"\boxed{1{,}200} after 2", 1200),
    (r"The answer is \(\mathbf{12}\), after 2", 12),
    ("The answer is __12__, after 2", 12),
    ("<answer>12</answer> after 2", 12),
    (r"<Thinking>\boxed{3}</Thinking> She has 12.", 12),
    ("<think>12", None),
    ("I cannot tell.", None),
  ],
)
def test_numbers_as_models_write_them(reply, number):
  assert parse_number(reply) == number


def test_the_tests_agree_with_values_worked_out_by_hand():
  assert mcnemar_p_value(only_first=1, only_second=9) == pytest.approx(2 * 11 / 1024)
  assert mcnemar_p_value(only_first=0, only_second=0) == 1
  assert holm_adjust([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
