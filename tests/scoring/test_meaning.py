"""What an answer may drop, and what a sentence concludes. The verdicts are model-labelled."""

import pytest

from polia import Row, answer_reward
from polia.scoring.answers import final_answer, same_answer
from tests.scoring.test_answers import verdicts

_SIGNS = [
    ("$5", "5 | 5 dollars", "₹5 | ₩5 | 5 rupees | 5₽"),
    ("₹5", "5 | 5 rupees | ₹ 5", "$5 | ₱5"),
    ("5 MW", "5MW | five MW", "5 mW | 5 mw | five mW"),
    ("5 mm", "5 MM | 5mm", "5 Mm | 5 mM"),
    ("8 GB", "8 gb", "8 Gb"),
    ("3 kg", "3 KG | 3 Kg", "3 g"),
    ("2 mL", "2 ml | 2 ML", "2 L"),
    ("Coca-Cola", "Coca-Cola\u00ae", "Coca-Cola+"),
    ("5", "5 yuan | 5 ohm | 5 horsepower", "5 lakh yuan"),
    ("2 MΩ", "2MΩ", "2 mΩ"),
    ("5 pm", "5 PM", "5 am"),
    ("K♥", "k♥ | K ♥ | K♥\ufe0f", "K♠ | K"),
    ("C#", r"c# | C♯ | C\#", "C | C♭"),
    ("C", "'C' | “C”", "C# | C' | C* | C♭"),
    ("✓", "✓.", "✗"),
    ("♀ cat", "♀ Cat", "♂ cat"),
    ('5"', "5 | 5 inches | 5\N{DOUBLE PRIME} | 5''", "5' | 5\N{PRIME}"),
    ("5'6\"", "5' 6\"", "5\"6' | 5 6"),
    ("f(x)", "'f(x)' | $f(x)$", r"f'(x) | f^{\prime}(x)"),
    ("f'(x)", "f\N{PRIME}(x) | f^\\prime(x)", "f(x) | f''(x)"),
    ("A'B", "a'b", "AB' | A B"),
    ("n", "N", "n! | n'"),
    ("3:4", "3 : 4", "3, 4"),
    ("the dog's bowl", "Dog\u2019s bowl | 'dog's bowl'", "cat's bowl"),
    ("o'brien's", "O'Brien's | O'BRIEN'S", "O'Neil's"),
    ("salt & pepper", "salt and pepper", "salt @ pepper"),
    ("5", "5 sheep | 5 in total | #5 | 5个", "5 lakh | 5 crores | 5 quadrillions | 5 gross | 5 arab | 5万 | 5‰"),
    ("500000", "5 lakh", "5 crore"),
]


@pytest.mark.parametrize(("answer", "reference", "is_right"), verdicts(_SIGNS))
def test_a_sign_that_has_a_meaning_counts(answer, reference, is_right):
    assert same_answer(answer, reference) is is_right


def test_options_may_differ_only_in_a_units_case():
    cases = verdicts([("B", "5 MW | B. 5 MW", "5 mW | B. 5 mW")])
    for question in ("Which?\nA. 5 mW\nB. 5 MW", "Which?\nA. 6 W\nB. 5 MW"):
        assert [case for case in cases if same_answer(*case[:2], question) != case[2]] == []


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        ("How many cats?", "5 cats | five black cats | 5 cats in total | 5 total", "5 dogs | There are 5 dogs. | 5 cm"),
        ("How many cats chase the dogs?", "5 cats", "5 dogs | 5 lakh cats | $5 | 5 pairs of cats"),
        ("How many of the red boxes are open?", "5 boxes | 5 red boxes", "5 blue boxes"),
        ("What is the number of people here?", "5 people | 5 persons", "5 cars"),
        ("How many vehicles are parked?", "5 cars | There are 5 red cars.", "5 dogs"),
        ("How many players are there?", "5 people", "5 animals"),
        ("How many pieces of pizza?", "5 slices", "5 plates"),
        ("How many of them are men?", "5 men", "5 lakh"),
        ("How many units long is AB?", "5 cm", "5 cats"),
        ("What number of cats is there?", "5 cats", "5 dogs"),
        ("Count the cats.", "5 cats", "5 dogs | 5 cat toys"),
        ("How many hours does it take?", "5 hours | 5 h", "5 minutes"),
        ("How many objects are left?", "5 cubes | 5 objects left", "5 grand"),
        ("What is the total?", "5 apples | 5 kWh | $5", "5 bazillion"),
    ],
)
def test_a_noun_must_fit_the_question(question, right, wrong):
    assert [case for case in verdicts([("5", right, wrong)]) if same_answer(*case[:2], question) != case[2]] == []


_CHOICE = "How long is it?\n(A) 6cm\n(B) 8cm\n(C) 9cm"
_CONCLUSIONS = [
    (
        _CHOICE,
        "B",
        "The correct option is therefore (B). | The answer is (B). The other side is 6cm long. | 答案是 (B) 8cm。"
        " | 由勾股定理得到。故选\uff1aB。 | 所以长度为8厘米。 | Half of 16 is 8. Thus, it is **(B) 8cm**."
        " | Therefore, option (B) is correct. | The correct option letter is B. | 答案是B\uff0c因为它居中。",
        "The answer is (B). Or it is the third one. | So it is (B) or (C). | 答案是 (B) 或 (C)。 | So it is not (B)."
        " | The answer is (B). It could be (C) as well. | 答案不是 (B)。",
    ),
    (
        "How many cats are there?",
        "4",
        "So, the missing number is 4. | The total is **4**. | 2 sit and 2 lie. The total is 2 + 2 = 4.\n\nEnjoy!"
        " | There are **4 cats**.\n\nThe oldest is 9."
        " | Therefore, the answer to your question is 4. | 因此\uff0c共有4只。",
        "So, the total is 4 or 5. | It is not **4**. | It is **4**, **5**."
        " | So it is 4. Wait, it is 5. | So it isn't 4."
        " | The number of dogs is 4. | So there are 4 dogs. | There are 4 cats. So the total is 4 or 5."
        " | So x is 4. Hence the total is 8. | If one leaves, the total is 4. | So it is less than 4.",
    ),
    ("What colour is it?", "red", "I see a bus. So its paint is red. | Its paint is **red**.", "So it is not red."),
    ("Is there a cat?", "yes", "Yes, there are 2 cats. The older one is **9**.", "No, there are 2 dogs."),
]


@pytest.mark.parametrize(
    ("question", "text", "reference", "is_right"),
    [(question, *case) for question, *row in _CONCLUSIONS for case in verdicts([row])],
    ids=lambda value: str(value)[:30],
)
def test_evaluation_reads_a_conclusion_and_the_reward_does_not(question, text, reference, is_right):
    assert same_answer(final_answer(text) or "", reference, question) is is_right
    assert answer_reward([text], [Row(question, answer=reference)]) == [0]


@pytest.mark.parametrize("rest", ["No, it is 6.", "Correction: it is 6.", "However, after recounting it is 6."])
def test_an_answer_that_is_taken_back_is_not_right(rest):
    assert not same_answer(final_answer(f"The answer is 5. {rest}") or "", "5")
