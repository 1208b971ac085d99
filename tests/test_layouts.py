"""Every layout comes to the same tokens, and a doubtful one is refused with the mapping to write."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from reading import chatml, ended
from tiny import assistant, user

from largepref import UserError
from largepref.data.layouts import split_texts

Q, GOOD, BAD = "why not", "the cat", "the dog"
PAIR = {"chosen": GOOD, "rejected": BAD}
TURNS = {"chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]}
WHOLE = {"chosen": [user(Q), assistant(GOOD)], "rejected": [user(Q), assistant(BAD)]}
EXPECTED = (chatml(Q), *ended(GOOD, BAD))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": Q, **PAIR},
        {"prompt": [user(Q)], **TURNS},
        {"prompt": [user(Q)], **PAIR},
        {"prompt": Q, **TURNS},
        {"prompt": [user([{"type": "text", "text": Q}])], **TURNS},
        WHOLE,
        {"prompt": "only a title", **WHOLE},
        {"prompt": [user(Q)], **WHOLE},
        {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {GOOD}", "rejected": f"\n\nHuman: {Q}\n\nAssistant: {BAD}"},
        {"chosen": chatml(Q) + ended(GOOD)[0], "rejected": chatml(Q) + ended(BAD)[0]},
        {
            "conversations": [{"from": "human", "value": Q}],
            "chosen": {"from": "gpt", "value": GOOD},
            "rejected": {"from": "gpt", "value": BAD},
        },
        {"instruction": Q, "input": "", "output": "ignored", **PAIR},
        {"system": "", "question": Q, **PAIR},
        {
            "input": {"messages": [user(Q)]},
            "preferred_output": [assistant(GOOD)],
            "non_preferred_output": [assistant(BAD)],
        },
        {"instruction": Q, "output": [GOOD, "a bird", BAD], "history": []},
        {"prompt": Q, "responses": [BAD, GOOD], "scores": [1, 2.5]},
        {"prompt": Q, "completions": [{"response": BAD, "overall_score": 3}, {"response": GOOD, "overall_score": 4}]},
        {"prompt": Q, "answers": [{"answer": BAD, "rank": 2}, {"answer": GOOD, "rank": 1}]},
        {"prompt": Q, "response_a": BAD, "response_b": GOOD, "score_a": "0", "score_b": "1"},
        {"messages": WHOLE["chosen"], "rejected_response": BAD},
        {"query": Q, "response": GOOD, "rejected_response": BAD},
        {"messages": [user(Q), assistant("ignored")], **PAIR},
        {
            "prompt": Q,
            **PAIR,
            "response": "x",
            "responses": ["x", "y"],
            "scores": [0, 1],
            "messages": [user("other")],
            "label": 0,
        },
    ],
)
def test_layout(reader, row):
    assert reader.texts([row]) == [EXPECTED]


def test_system_history_and_input(reader):
    row = {"system": "be brief", "history": [["hi", "hello"]], "instruction": Q, "input": "here", **PAIR}
    assert reader.texts([row])[0][0] == chatml("be brief", "hi", "hello", f"{Q}\nhere")


def test_a_system_prompt_that_first_appears_late_is_used(reader):
    rows = [{"prompt": Q, **PAIR}] * 150 + [{"system": "be brief", "prompt": Q, **PAIR}]
    assert reader.texts(rows)[-1][0] == chatml("be brief", Q)


def test_unpaired_labels(reader):
    assert reader.texts([{"prompt": Q, "completion": GOOD, "label": True}]) == [(chatml(Q), *ended(GOOD, ""))]
    assert reader.texts([{"messages": WHOLE["rejected"], "label": "false"}]) == [(chatml(Q), *ended("", BAD))]


def test_a_list_loses_only_its_useless_answers(reader):
    facts = reader.facts([{"prompt": Q, "responses": [GOOD, "", BAD, GOOD, "a bird"], "scores": [3, 2, 1, 0, 1]}])
    assert facts["samples"][0]["scores"] == [3, 1, 1]
    assert (facts["pairs"], facts["truncated"]) == (2, 1)


def test_one_conversation_may_begin_the_other(reader):
    row = {"chosen": WHOLE["chosen"], "rejected": [*WHOLE["chosen"], user("and"), assistant(BAD)]}
    ((prompt, chosen, rejected),) = reader.texts([row])
    assert (prompt, chosen) == EXPECTED[:2]
    assert prompt + rejected == chatml(Q, GOOD, "and") + ended(BAD)[0]


def test_every_dropped_row_is_counted_by_reason(reader):
    rows = [
        WHOLE,
        WHOLE | {"rejected": WHOLE["chosen"]},
        WHOLE | {"rejected": [user(Q), assistant(" ")]},
        WHOLE | {"rejected": [user(Q)]},
        WHOLE | {"rejected": [user("other"), assistant(BAD)]},
    ]
    facts = reader.facts(rows)
    assert (facts["rows"], facts["examples"]) == (5, 1)
    assert facts["dropped"] == {"identical answers": 1, "empty answer": 2, "the answers follow different prompts": 1}


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"a": Q, "b": GOOD, "c": BAD}, "data.columns.chosen=COLUMN"),
        ({"ask": Q, **PAIR}, "data.columns.prompt=ask"),
        ({"question": Q, "context": "a story", **PAIR}, "data.columns.input=context"),
        ({"prompt": Q, "responses": [GOOD, BAD]}, "data.columns.ranked=responses"),
        ({"prompt": Q, "chosen": GOOD, "worse": BAD}, "data.columns.rejected=COLUMN"),
        ({"prompt": Q, "preferred": GOOD, "accepted": GOOD, "rejected": BAD}, "data.columns.chosen=preferred"),
    ],
)
def test_a_doubtful_file_gets_its_columns_and_a_mapping(reader, row, advice):
    with pytest.raises(UserError) as error:
        reader.facts([row])
    assert f"Columns found: {', '.join(row)}." in str(error.value)
    assert advice in str(error.value)


def test_a_mapping_covers_the_rest(reader):
    row = {"Ask": Q, "pair": {"win": GOOD, "lose": BAD}, "chosen": "decoy"}
    assert reader.texts([row], columns={"prompt": "Ask", "chosen": "pair.win", "rejected": "pair.lose"}) == [EXPECTED]
    with pytest.raises(UserError, match="names nowhere, which is not there"):
        reader.facts([row], columns={"prompt": "nowhere"})


def test_a_transcript_splits_at_its_last_shared_turn(base_reader):
    start = "\n\nHuman: hi\n\nAssistant: hello\n\nHuman: why\n\nAssistant:"
    rows = [{"chosen": start + " the cat", "rejected": start + " the cat sees"}]
    assert base_reader.texts(rows) == [("<s>" + start, " the cat<|im_end|>", " the cat sees<|im_end|>")]


PIECES = st.lists(st.sampled_from(["a", "b", " ", "\n", "é", "猫", "\n\nAssistant:", "\n\nHuman: "]), max_size=8).map(
    "".join
)


@given(PIECES, PIECES, PIECES)
def test_splitting_loses_no_text(shared, first, second):
    assume(first != second)
    texts = [shared + first, shared + second]
    prompt, answers = split_texts(texts, ["\n\nAssistant:"])
    assert [prompt + answer for answer in answers] == texts
    if "\n\nAssistant:" in shared:
        assert prompt.endswith("\n\nAssistant:")
    elif shared.strip() and "Assistant" not in prompt:
        assert all(answer.strip() for answer in answers)


def test_a_column_that_starts_late_is_not_lost(reader):
    rows = [{"instruction": Q, **PAIR}] * 150 + [{"instruction": Q, "input": "here", **PAIR}]
    assert reader.texts(rows)[-1][0] == chatml(f"{Q}\nhere")
    with pytest.raises(UserError, match="line 151: context has text here"):
        reader.facts([{"prompt": Q, "context": "", **PAIR}] * 150 + [{"prompt": Q, "context": "here", **PAIR}])


def test_answers_may_go_on_from_a_prompt_that_ends_with_the_assistant(reader):
    assert reader.texts([{"prompt": [user("hi"), assistant("hello")], **WHOLE}])[0][0] == chatml("hi", "hello", Q)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": WHOLE["chosen"]},
        {"prompt": Q, "completion": GOOD},
        {"instruction": Q, "output": GOOD},
        {"prompt": Q, "chosen": GOOD},
        {"prompt": Q, "chosen": GOOD, "rejected": GOOD},
        {"prompt": Q, "responses": [BAD, GOOD], "scores": [1, 2]},
        WHOLE,
    ],
)
def test_sft_takes_the_best_answer_of_any_layout(reader, row):
    assert reader.texts([row], recipe={"loss.type": "sft"}) == [(chatml(Q), *ended(GOOD, ""))]


def test_sft_drops_bad_answers_and_kto_takes_the_ends_of_a_list(reader):
    rows = [{"prompt": Q, "completion": BAD, "label": label} for label in (False, True)]
    assert reader.facts(rows, recipe={"loss.type": "sft"})["dropped"] == {"labelled as bad": 1}
    (sample,) = reader.facts([{"prompt": Q, "ranked": [GOOD, "so so", BAD]}], recipe={"loss.type": "kto"})["samples"]
    assert "response_ids" not in sample
    assert reader.tokenizer.decode(sample["rejected_ids"]) == ended(BAD)[0]


@pytest.mark.parametrize(
    "row",
    [{"Question": Q, "answer": "4"}, {"prompt": WHOLE["chosen"][:1]}, {"messages": WHOLE["chosen"]}, WHOLE],
)
def test_an_online_run_takes_the_prompt_of_any_layout(reader, row):
    assert reader.texts([row], recipe={"online.reward": "math"}) == [(chatml(Q), "", "")]


def test_a_prompt_that_leaves_no_room_to_answer_is_dropped(reader):
    facts = reader.facts([{"prompt": Q * 40}, {"prompt": Q}], recipe={"online.reward": "math"}, max_length=300)
    assert (facts["examples"], facts["dropped"]) == (1, {"no room after the prompt for online.max_new_tokens": 1})


def test_turns_that_differ_only_in_an_id_are_one_prompt(reader):
    row = {side: [turn | {"id": side} for turn in turns] for side, turns in WHOLE.items()}
    assert reader.texts([row]) == [(chatml(Q), *ended(GOOD, BAD))]
