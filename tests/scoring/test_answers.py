"""Pairs of answers and references with their verdicts (model-labelled), and properties that any answer has."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import ROUND_HALF_UP, Decimal
from importlib.util import find_spec

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polia import Row, answer_reward
from polia.adapters.verl.reward import compute_score
from polia.scoring.answers import final_answer, same_answer

needs_math_verify = pytest.mark.skipif(not find_spec("math_verify"), reason="needs math-verify")


def verdicts(table):
    """Each row is a reference, its right answers and its wrong ones, the answers divided by ` | `."""
    return [
        (answer, reference, is_right)
        for reference, right, wrong in table
        for answers, is_right in ((right, True), (wrong, False))
        for answer in answers.split(" | ")
    ]


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        (r"<think>\boxed{1}</think>Answer: 3 <answer> 2 </answer>", "2"),
        ("<answer>2</answer><answer>2</answer>", None),
        ("<answer></answer> 2", None),
        (r"<think>\boxed{1}</think> So $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"It is \boxed{2}. Answer: \boxed{2}", "2"),
        (r"\boxed{2} or \boxed{3}", None),
        (r"\boxed{\frac{1}{", None),
        ("The answer is hard to see, so I count them all.\n\n**Final Answer:** 4", "4"),
        ("**Answer**: B", "B"),
        ("Final answer:\nThe correct answer is **B**.", "**B**."),
        ("So the correct option is (C).", "(C)."),
        ("Answer: 2\nAnswer: 3", None),
        ("The answer is 2, or the answer is 3", None),
        ("The answer is 2.\nAnswer: 2", "2"),
        ("Answer: 2\nor 3", "2\nor 3"),
        ("The answer is", None),
        ("The answer is 1, I think.</think>\n\nblue", "blue"),
        ("<think>The answer is 2", None),
        (r"<think>1</think><rethink>\boxed{2}", None),
        ("<think>2</think>", None),
        ("<think>It goes in <answer> tags.</think><answer>B</answer>", "B"),
        ("<answer>A</answer></think>", "A"),
        ("The bag is blue.\n\n**B**", "**B**"),
        ("A. the red one\n\nB. the blue one", "A. the red one\n\nB. the blue one"),
        ("Yes, there is a dog.\n\nHope that helps!", "Yes, there is a dog.\n\nHope that helps!"),
        ("**Answer:** 3\n\n**Explanation:** I see 2 and 1.", "3"),
        ("I count them.\n### Final Answer\n3", "3"),
        ("So the correct option is B.\n\nAnswer: (B) blue", "(B) blue"),
        (r"\boxed{B}, so \boxed{\text{B}}", r"\text{B}"),
        (" two cups\n", "two cups"),
        ("", None),
    ],
)
def test_final_answer(completion, answer):
    assert final_answer(completion) == answer


_PLAIN = [
    ("cat", r"The Cat. | a cat | **cat** | \text{cat} | \boxed{cat} | The answer is cat", "cats | cat or dog | act"),
    ("dog", '"dog"', "god | not dog | dog, cat | "),
    ("E. coli", "e coli", "E"),
    ("2", r"two | 2.0 | +2 | (2) | $2$ | \(2\) | 4/2 | x = 2 | about 2 | \boxed{2}", "-2 | 20 | 2x | 2m | 2nd | 2/0"),
    ("2", "2 cups | Two red cups. | There are 2 cups on the table.", "2 dozen | 2 million | 2 thirds | 2 cups or more"),
    ("2", "2 cm | 2cm", "2 or 3 | 2, 3 | 3, 2 | 2 3 | 2-3 | 2 to 3 | 2\n3 | 2 (or 3) | 2 cups, three plates | 3 = 2"),
    ("2", "2 feet", "not 2 | at least 2 | 2 maybe | >2 | two three | 2 plus | 2 or more | 2 cups and a plate | 2 pi"),
    ("0", "zero | none | -0", "no | o"),
    ("21", "twenty-one | Twenty one", "twenty | twenty, one | twenty or one | 20 1"),
    ("105", "one hundred and five", "one hundred | one and five"),
    ("2,300,040", "2300040 | two million three hundred thousand and forty | 2.30004 million", "2.300040"),
    ("-3", "minus three | \N{MINUS SIGN}3 | - 3", "3"),
    ("1.5", r"3/2 | 1 1/2 | 1½ | 1\frac{1}{2} | $\dfrac{3}{2}$ | 15e-1", "11/2 | 1,5 | 15"),
    ("11/2", "5.5", "1.5"),
    ("1/3", r"\frac{2}{6}", "0.33 | 0.333333"),
    ("45", r"45° | 45^\circ | $45^{\circ}$ | 45 degrees | \angle ABC = 45°", "45° or 135°"),
    ("45°", "45 | forty-five degrees", "45% | 45 cm | 45 cups"),
    ("2°C", "2 degrees Celsius", "2°F"),
    ("$5", r"5 | 5 dollars | \$5.00", "€5 | 5% | -$5 | 5 cents"),
    ("50%", r"50 | 50 percent | 50\%", "0.5 | $50"),
    ("0.5", "1/2 | .5", "50%"),
    ("6cm", r"6 | 6 centimetres | 6 \text{ cm}", "6 m | 60 mm | 6 cm²"),
    ("6 cm²", r"6 square centimeters | 6\,\mathrm{cm}^2", "6 cm"),
    ("2 cups", "two cup", "2 plates"),
    ("10 Downing Street", "10 downing street", "10"),
    ("10-20", "10 - 20 | 10\N{EN DASH}20", "20-30 | -10"),
    ("2020/1/2", "2020/01/02", "2020/2/1 | 1010"),
    ("10:30", "10:30.", "1:3"),
    ("B2", "b2", "2B"),
    ("yes", "Yes, it is. | yes it is | True | **Yes**, there is a dog. | Yes!", "yes and no | yes or no | yes/no"),
    ("yes", "Yes.\nThe cup is red.", "Yes, no | Yes. No. | Yes, maybe | not yes | yesterday | no | Yes, or false | 1"),
    ("no", "No, there is no cat or dog. | False. | No!", "on | no idea | no one | No, yes | No. 5 | not no | 0"),
    (
        "B",
        "b | (B) | B. | B, | B! | B) | **B** | [B] | Option B | B. the dog | (B) a dog | Answer: B",
        "A | Bee | B-52 | \u0130",
    ),
    (
        "B",
        r"\text{(B)} | B: it's red",
        "B or C | B, C | BC | B and C | B/C | B. C | (B) or (C) | not B | B. Or maybe not",
    ),
    ("J", "Option J | (j)", "I | J or K"),
    ("A", "a | (a) | A. A dog", "A dog | a or b | A, B | an"),
    ("A, C", "C, A | A and C | (A), (C) | a,c | AC | Options A and C", "A | A, B, C | A or C | A, B | A, A"),
    ("B, A, C", "B A C", "A, B, C"),
]


@pytest.mark.parametrize(("answer", "reference", "is_right"), verdicts(_PLAIN))
def test_an_answer_with_no_question(answer, reference, is_right):
    assert same_answer(answer, reference) is is_right


@pytest.mark.parametrize(
    ("question", "reference", "right", "wrong"),
    [
        ("What colour is the suit?", "orange", "The suit is orange.", "The helmet is orange."),
        ("What colour are the eyes?", "green", "The eyes are green in color.", "The eyes are not green."),
        ("What does the camera stand on?", "tripod", "The camera is on a tripod.", "The camera is in a tripod."),
        ("Where is the cat?", "on the bed", "It is on the bed.", "It is on the bed or the sofa."),
        ("Is the cup red or blue?", "blue", "The cup is blue.", "The cup is red. The cup is blue."),
        ("Is the cup red or blue?", "blue", "It is blue", "Red or the cup is blue"),
        ("What colour is the bag?\nA. red\nB. blue", "B", "The bag is blue.", "The bag is red."),
        ("How long is the side?", "6", "The side is six cm.", "The side is at least 6."),
        ("Is this statement true or false?", "true", "The statement is true.", "The statement is false."),
    ],
)
def test_a_sentence_may_echo_the_question(question, reference, right, wrong):
    assert same_answer(right, reference, question) and not same_answer(wrong, reference, question)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *((hedge, "yes") for hedge in ("yes, or not", "yes, probably not", "Yes. It is not.")),
        ("B\nA could be right too", "B"),
        *((hedge, "x=3") for hedge in ("x=2. x=3", "x=2 & x=3")),
        (r"2\equiv 3", "3"),
    ],
)
def test_an_answer_that_is_taken_back_earns_nothing(answer, reference):
    assert not same_answer(answer, reference, "Which?\nA. cat\nB. dog" * (reference == "B"))


def test_a_reference_may_lose_a_noun_that_the_question_has():
    assert same_answer("2", "2 cups", "How many cups are there?")
    assert not same_answer("2", "2 cups", "What is on the table?")


_LAYOUTS = [
    "Which?\nA. {}\nB. {}\nC. {}\nAnswer with the option's letter.",
    "Hint: give the letter, e.g., A, B, C, D, at the end.\nQuestion: Which?\nChoices:\n(A) {}\n(B) {}\n(C) {}",
    "Go to point A. Then to point B. Which?\r\nA) {}\r\nB) {}\r\nC) {}",
    "Which?\nChoices:\nA:{}\nB:{}\nC:{}",
    "Which option is right?\nOptions: A: {}, B: {}, C: {}",
    "Which? (A) {} (B) {} (C) {}",
    "Which?\n(a) {}\n(b) {}\n(c) {}",
]
# The options, and answers that pick the second and that do not.
_CHOICES = [
    (
        ("A cat.", "A dog.", "A big dog."),
        "B | (b) | **B** | Option B | B. A dog | (B) dog | B dog | dog | A dog | B\n\nIt barks. | B. Dog, as it barks",
        "A | cat | B. cat | A. dog | B. A big dog | B or C | B, C | dog or cat | B. dog\nC. big dog | B. not dog | D",
    ),
    (("2", "1", "0.5"), "B | 1 | one | 1.0 | B. 1 | (B) 1", "2 | B. 2 | B. 1/2 | B. 7 | 1 or 2 | A. 1 | B. 1, 2"),
    (("5 m", "5 cm", "6 cm"), "5cm | B. 5 centimeters", "5 | 5 m"),
    (("P", "Q", "R"), "Q | q | B | B. Q", "P | B. P | Q, R"),
    (("A", "B", "C"), "B | (B) | B. B | (B) B", "A | B. C | B, C"),
    (("b", "a", "c"), "a | B | B. a", "b | A"),
    (("Only A", "A and C", "Only C"), "A and C | B | B. A and C", "A | C"),
    (("yes", "no", "unknown"), "No, it is not. | B. No", "yes | no or yes"),
]


@pytest.mark.parametrize("layout", _LAYOUTS)
@pytest.mark.parametrize(("options", "right", "wrong"), _CHOICES, ids=lambda value: str(value)[:20])
def test_options(layout, options, right, wrong):
    cases = verdicts((reference, right, wrong) for reference in ("B", options[1]))
    assert [case for case in cases if same_answer(*case[:2], layout.format(*options)) != case[2]] == []


def test_a_capital_is_a_label_before_it_is_another_options_text():
    question = _LAYOUTS[0].format("C", "A", "B")
    assert [same_answer(answer, "A", question) for answer in ("A", "A. C", "B", "B. A")] == [True, True, False, False]


def test_the_rewards_read_the_question_and_need_the_tag():
    question = _LAYOUTS[0].format("cat", "dog", "cow")
    assert answer_reward(["<answer>dog</answer>", r"\boxed{B}"], [Row(question, answer="B")] * 2) == [1, 0]
    assert same_answer(final_answer(r"\boxed{dog}"), "B", question)
    assert compute_score("pets", "<answer>dog</answer>", "B", {"question": question})["acc"] == 1


_FORMULAS = [
    (r"2\sqrt{3}", r"\sqrt{12} | 2√3 | 2*sqrt(3) | $2\sqrt3$ cm | x=2\sqrt{3}", r"3.46 | 3\sqrt{2} | \pm 2\sqrt{3}"),
    (r"\sqrt{2}+1", r"1+\sqrt{2}", r"\sqrt{2+1} | 1+\sqrt{2}, 3 | 3 or 1+\sqrt{2} | not 1+\sqrt{2} | 3=1+\sqrt{2}"),
    (r"\frac{\pi}{2}", "π/2 | pi/2 | 0.5\\pi", r"\pi | $\pi$ or $\pi/2$ | \boxed{\pi} \boxed{\pi/2}"),
    ("(x+1)^2", "x²+2x+1 | x**2 + 2*x + 1", "x^2+1 | (y+1)^2"),
    (r"\pi r^2 h", r"h \pi r^2", r"\pi r^2"),
    ("y = 2x + 1", "y = 1 + 2x | 2x+1", "y = 2x - 1"),
    ("x ≤ 3", r"3 \geq x | x <= 3", "x < 3"),
    ("[1, 2)", r"\left[1, \frac{4}{2}\right)", "(1, 2] | [1, 2]"),
    ("(1, 2)", "(1,2) | (1, 4/2)", "(2, 1)"),
    (r"\{1, 2\}", r"\{2, 1\}", r"\{1, 2, 3\} | 1"),
    ("1024", "2^10 | 2¹⁰ | 32 \N{MULTIPLICATION SIGN} 32", r"2^{11} | 2^{10}, 2^{11} | \frac{1}{"),
    ("3", r"\log_2 8 | 1+2", "1 2"),
    ("0", r"\sin \pi | \sqrt{2}\sqrt{2} - 2", "10^{-20} | 0/0"),
    ("120", "5!", "100000!"),
    ("0.3", "0.1 + 0.2", "0.1 + 0.21"),
    (r"1.6 \times 10^{-19}", "1.6e-19", r"3.2 \times 10^{-19} | 0"),
]


@needs_math_verify
@pytest.mark.parametrize(("answer", "reference", "is_right"), verdicts(_FORMULAS))
def test_a_formula(answer, reference, is_right):
    assert same_answer(answer, reference) is is_right


@needs_math_verify
def test_a_formula_is_rounded_too():
    assert [same_answer(r"\sqrt{2}", "1.41", decimals=places) for places in (1, 2, 3, None)] == [1, 1, 0, 0]


@needs_math_verify
def test_threads_get_their_own_verdicts_and_outlive_an_endless_formula():
    pairs = [(f"{n}x + x", f"{n + n % 2}x") for n in range(2, 10)]
    pairs.insert(4, ("9^{9^{9^{9}}}", "2"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(same_answer, *zip(*pairs, strict=True))) == [0, 1, 0, 1, 0, 0, 1, 0, 1]


def test_an_answer_is_never_run(tmp_path):
    assert not same_answer(f"1+len(open('{tmp_path}/made','w').name)*0", "1")
    assert not list(tmp_path.iterdir())


def test_only_formulas_need_math_verify_and_its_absence_is_said_once(tmp_path):
    (tmp_path / "math_verify.py").write_text("raise ImportError('not here')")
    script = """
import sys
from polia.scoring.answers import same_answer
print(same_answer("1/2", "0.5"), same_answer("2", "3 cm"), same_answer("on", "no"), same_answer("B", "C"), flush=True)
print(same_answer("1+x", "x+1"), same_answer("2+x", "x+2"), same_answer("x + 1", "x+1"), "sympy" in sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, stderr=subprocess.STDOUT, text=True
    )
    assert printed.splitlines() == [
        "True False False False",
        "Formulas are compared as text, because math-verify did not start (ImportError: not here).",
        "False False True False",
    ]


@given(*[st.decimals(-3, 3, places=3)] * 2, st.integers(0, 3))
def test_rounding_is_that_of_the_decimal_module(first, second, places):
    rounded = [number.quantize(Decimal(10) ** -places, ROUND_HALF_UP) for number in (first, second)]
    assert same_answer(str(first), str(rounded[0]), decimals=places)
    assert same_answer(str(first), str(second), decimals=places) == (rounded[0] == rounded[1])


_CANDIDATES = [("2", "3", "23"), ("A", "B", "C"), ("yes", "no"), ("red", "blue")]
_PIECES = [*(one for kind in _CANDIDATES for one in kind), *" ,.:\n()*$%{}", " or ", "not ", "two", " cups", "Answer: "]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(_PIECES) | st.characters(), max_size=6).map("".join))
def test_no_answer_is_right_for_two_references(answer):
    for kind in _CANDIDATES:
        assert sum(same_answer(answer, reference) for reference in kind) <= 1
    assert sum(same_answer(answer, letter, _LAYOUTS[0].format("2", "red", "A")) for letter in "ABC") <= 1


@pytest.mark.parametrize(
    "unit",
    [
        r"\boxed{",
        "{",
        "answer: ",
        "</think>",
        "$",
        "(A) ",
        "\n",
        "one ",
        "1",
        "**",
        "So is 1. ",
        " '",
        "答案是",
        " <answer>",
        "how many ",
    ],
)
def test_long_texts_take_linear_time(unit):
    for length in (1_900, 200_000):
        text = unit * (length // len(unit)) + "?"
        assert not same_answer(final_answer(text) or "", "7", text)
        assert not same_answer("8", "7", text)
