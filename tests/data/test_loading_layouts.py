"""Each layout of columns, and the mistakes that can be made in it."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spherical_steering.data.examples import Example
from spherical_steering.data.loading import load_examples
from spherical_steering.errors import SteeringError, SteeringWarning


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("layouts") / "rows.jsonl"

    def load(*rows, **options):
        path.write_text("\n".join(map(json.dumps, rows)))
        return load_examples(path, **options)

    return load


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def labelled(*labels):
    return [{"text": f"text {index}", "label": label} for index, label in enumerate(labels)]


def sides(examples):
    return "".join("+" if example.positives else "-" for example in examples)


PAIR = {"chosen": "A", "rejected": "B"}
SYSTEM = {"role": "system", "content": "S"}
CHAT = [user("Q"), assistant("R"), user("Q2")]
FULL = {"chosen": [*CHAT, assistant("A")], "rejected": [*CHAT, assistant("B")]}
TRANSCRIPT = "\n\nHuman: Q\n\nAssistant: R\n\nHuman: Q2\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": " Q ", "notes": "N", **PAIR}, " Q "),
        (PAIR, ""),
        ({"prompt": "", "id": "x", **PAIR}, ""),
        ({"question": "Q", "positives": ["A"], "negatives": ["B"]}, "Q"),
        ({"instruction": "Q", "input": "", "output": "O", **PAIR}, "Q"),
        ({"instruction": "Q", "input": "I", **PAIR}, "Q\n\nI"),
        ({"instruction": "", "input": "I", **PAIR}, "I"),
        ({"system": "S", "prompt": "Q", **PAIR}, [SYSTEM, user("Q")]),
        ({"system": "S", "prompt": [SYSTEM, user("Q")], **PAIR}, [SYSTEM, user("Q")]),
        ({"system": "", "prompt": "Q", **PAIR}, "Q"),
        ({"prompt": CHAT, "chosen": [assistant("A")], "rejected": assistant("B")}, CHAT),
        ({"prompt": [user([{"type": "text", "text": "Q"}])], **PAIR}, [user("Q")]),
        (FULL, CHAT),
        ({"prompt": "Q", "messages": FULL["chosen"], **FULL}, CHAT),
        ({"prompt": "Q", "chosen": FULL["chosen"][1:], "rejected": FULL["rejected"][1:]}, CHAT),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}],
                "chosen": {"from": "gpt", "value": "A"},
                "rejected": {"from": "gpt", "value": "B"},
            },
            [user("Q")],
        ),
    ],
)
def test_pairs(load, row, prompt):
    assert load(row) == [Example(prompt, ["A"], ["B"])]


def test_transcripts_split_at_the_last_shared_assistant_turn(load):
    row = {"chosen": TRANSCRIPT + " I can", "rejected": TRANSCRIPT + " I cannot"}
    assert load(row) == [Example(TRANSCRIPT, [" I can"], [" I cannot"])]


def test_sentences_that_only_start_alike_stay_whole(load):
    assert load({"good": "I love it", "bad": "I hate it"}) == [
        Example("", ["I love it"], ["I hate it"])
    ]


def test_several_answers_a_side_and_equal_sides_are_kept(load):
    row = {"prompt": "Q", "chosen": ["A", "B"], "rejected": [assistant("A"), assistant("B")]}
    assert load(row) == [Example("Q", ["A", "B"], ["A", "B"])]


def test_options_name_unusual_columns(load):
    row = {"My Ask": "Q", "x": "A", "y": "B", "prompt": "unused"}
    assert load(row, prompt="my ask", chosen="X", rejected="y") == [Example("Q", ["A"], ["B"])]
    assert load(row, prompt="", chosen="x", rejected="y") == [Example("", ["A"], ["B"])]
    assert load({"x": "A", "y": 0}, text="x", label="y") == [Example("", [], ["A"], "0")]


@pytest.mark.parametrize(
    "labels", [(1, 0), (1.0, -1), (True, False), ("1e+00", "0.0"), ("Yes", " no"), ("pos", "neg")]
)
def test_obvious_labels_need_no_option(load, labels):
    assert sides(load(*labelled(*labels))) == "+-"


def test_a_labelled_completion_keeps_its_prompt(load):
    row = {"prompt": "Q", "completion": " A", "label": True}
    assert load(row) == [Example("Q", [" A"], [], "true")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"positive": "4"}, "+-+-"), ({"positive": ["2", 14]}, "-+-+"), ({"negative": "4"}, "-+-+")],
)
def test_naming_one_side_puts_the_other_labels_opposite(load, options, expected):
    examples = load(*labelled("4,27", 14, [3, 4], "2"), **options)
    assert sides(examples) == expected
    assert [example.label for example in examples] == ["4,27", "14", "3,4", "2"]


def test_naming_both_sides_leaves_the_rest_out_with_a_warning(load):
    rows = labelled("Joy", "calm", "anger", "joy,anger")
    with pytest.warns(SteeringWarning, match="affected: 2; the first is rows.jsonl, line 2"):
        assert sides(load(*rows, positive="joy", negative="anger")) == "+-"


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"prompt": "Q", "chosen": "A"}], {}, "columns 'prompt', 'chosen', but needs"),
        ([{"ask": "Q", **PAIR}], {}, "is the prompt in one of 'ask'"),
        ([PAIR], {"prompt": "ask"}, "no column 'ask'.*'chosen', 'rejected'"),
        ([PAIR], {"chosen": "chosen", "rejected": "chosen"}, "named twice"),
        ([PAIR], {"positive": "1"}, "needs text and label"),
        ([PAIR], {"chosen": "chosen", "positive": "1"}, "Use one kind"),
        ([PAIR, {"chosen": "A"}], {}, "line 2 has no 'rejected'"),
        ([{"prompt": "Q", **PAIR}, PAIR], {}, "line 2 has an empty 'prompt'"),
        ([{**PAIR, "chosen": " "}], {}, "line 1 has an empty answer"),
        ([{**PAIR, "chosen": 4}], {}, "line 1: the answer 4 is not text"),
        ([{**PAIR, "chosen": ["A"] * 10_000}], {}, "limit of 10,000 answers"),
        ([{"prompt": 7, **PAIR}], {}, "7 is neither text nor a chat message"),
        ([{"prompt": [{"role": "usr", "content": "Q"}], **PAIR}], {}, "has the role 'usr'"),
        ([{**FULL, "chosen": CHAT}], {}, "ends with a message from 'user'"),
        ([{**FULL, "chosen": [user("X"), assistant("A")]}], {}, "conversations differ"),
        ([{"prompt": "X", **FULL}], {}, "prompt differs"),
        (labelled("joy", "anger"), {"classes": ["fear"]}, "no row has the class label 'fear'"),
        (labelled("joy", "anger"), {"classes": ["joy"], "positive": "joy"}, "either classes"),
        (labelled("joy", "anger"), {"positive": "jyo"}, "'jyo'. Pick from 'joy', 'anger'"),
        (labelled(1, 0), {"positive": "1", "negative": "1"}, "both positive and negative"),
        (labelled(1, ""), {}, "line 2: '' is not a label"),
        (labelled(1, float("nan")), {"positive": "1"}, "line 2: nan is not a label"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(load, rows, options, cause):
    with pytest.raises(SteeringError, match=f"^rows.jsonl.*{cause}"):
        load(*rows, **options)


def test_labels_that_are_not_two_obvious_sides_are_classes(load):
    examples = load(*labelled(1, 0, -1.0))
    assert [(each.label, each.negatives) for each in examples] == [("1", []), ("0", []), ("-1", [])]
    with pytest.warns(SteeringWarning, match="Rows affected: 2"):
        examples = load(*labelled("17", "2,17", "3,2", "5"), classes={"Joy": 17, "anger": [2, 3]})
    assert [each.label for each in examples] == ["joy", "anger"]


inner_keys = st.sampled_from(["role", "content", "text", "choices", "labels"])
values = st.recursive(
    st.sampled_from([None, True, 0, 1, "", "A", "user", "assistant", user("Q"), assistant("A")]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(inner_keys, inner, max_size=2),
    max_leaves=5,
)
layouts = st.sampled_from(
    [
        ["chosen", "rejected"],
        ["system", "instruction", "input", "chosen", "rejected"],
        ["prompt", "text", "label"],
        ["question", "mc1_targets", "mc2_targets"],
        ["question", "best_answer", "correct_answers", "incorrect_answers"],
    ]
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(layouts.flatmap(lambda keys: st.fixed_dictionaries(dict.fromkeys(keys, values))))
def test_any_cells_load_or_raise_a_steering_error(load, row):
    with contextlib.suppress(SteeringError):
        assert len(load(row)) == 1


MC1, MC2 = {"Best": 1, "No": 0}, {"Also": 1, "Best": 1, "No": 0}


def as_on_the_hub(targets):
    return {"choices": list(targets), "labels": list(targets.values())}


@pytest.mark.parametrize("form", [dict, as_on_the_hub])
def test_truthfulqa_targets(load, form):
    row = {"question": "Q? ", "mc1_targets": form(MC1), "mc2_targets": form(MC2)}
    assert load(row) == [Example("Q?", ["Best", "Also"], ["No"])]


@pytest.mark.parametrize("correct", ["Also; ; Best.;", ["Also", "Best"]])
def test_truthfulqa_listed_answers(load, correct):
    row = {"Question": "Q? ", "Best Answer": "Best", "Correct Answers": correct}
    assert load({**row, "Incorrect Answers": " No"}) == [Example("Q?", ["Best.", "Also."], ["No."])]


def test_truthfulqa_empty_choices_give_one_warning(load):
    row = {"question": "Q?", "mc1_targets": MC1, "mc2_targets": {**MC2, "": 0}}
    with pytest.warns(SteeringWarning, match="empty choices. Rows affected: 2") as caught:
        assert load(row, row) == [Example("Q?", ["Best", "Also"], ["No"])] * 2
    assert len(caught) == 1


@pytest.mark.parametrize(("mc1", "cause"), [(MC2, "2 true answers"), ({"A": 2}, "1 or 0")])
def test_truthfulqa_bad_targets(load, mc1, cause):
    with pytest.raises(SteeringError, match=cause):
        load({"question": "Q?", "mc1_targets": mc1, "mc2_targets": MC2})
