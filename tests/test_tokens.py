"""Every token: against `apply_chat_template`, on real templates and a real SentencePiece model."""

import json
import random
import re
from pathlib import Path

import pytest
import sentencepiece
import trl
from hypothesis import given
from hypothesis import strategies as st
from reading import Reader, chatml, ended
from tiny import CHATML, assistant, make_model, make_tokenizer, save_model, sentence, user
from transformers import AutoTokenizer

from largepref import UserError
from largepref.config.data import DataConfig
from largepref.data.layouts import Preference
from largepref.data.rows import BrokenRow, Dropped
from largepref.data.tokenise import Tokeniser

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
# These take only lists of image and text parts.
FAMILIES = [
    path.stem
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if not re.match(r"idefics|smolvlm|llava", path.stem) and not path.stem.endswith("_training")
]
SYSTEM = {"role": "system", "content": "be brief"}
PLAIN = make_tokenizer()


def tokenise(tokenizer, prompt, *answers, limit=10_000, args=None, **settings):
    tokeniser = Tokeniser(tokenizer, DataConfig(train="unused", **settings), limit, "preferences")
    return tokeniser(Preference(prompt, list(answers), [1.0, 0.0], template_args=args or {}))


def with_template(family):
    """Its markers are special tokens, as in the family's own tokenizer."""
    template = (TEMPLATES / f"{family}.jinja").read_text()
    tokenizer = type(PLAIN)(
        tokenizer_object=PLAIN.backend_tokenizer, **PLAIN.special_tokens_map, chat_template=template
    )
    markers = set(re.findall(r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>|<\w+_of_turn>|\[/?INST\]", template))
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(markers)})
    return tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_real_templates(family):
    tokenizer = with_template(family)
    for prompt in ([user("why not")], [SYSTEM, user("hi"), assistant("hello"), user("why not")]):
        try:
            at_inference = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        except Exception:
            with pytest.raises(BrokenRow, match="the chat template refuses"):
                tokenise(tokenizer, prompt, "the cat", "a dog")
            continue
        result = tokenise(tokenizer, prompt, "the cat", "a dog")
        assert result.prompt == at_inference[: len(result.prompt)]
        assert len(tokenizer.decode(at_inference[len(result.prompt) :])) < 40  # at most an opened think block
        assert "why not" in tokenizer.decode(result.prompt)
        for answer, ids in zip(("the cat", "a dog"), result.responses, strict=True):
            assert answer in tokenizer.decode(ids)
            assert ids.count(tokenizer.eos_token_id) <= 1
            whole = tokenizer.apply_chat_template([*prompt, assistant(answer)])["input_ids"]
            # They differ only where a template renders the earlier turns differently once they are answered.
            assert result.prompt + ids == whole or whole[: len(result.prompt)] != result.prompt == at_inference

    for thinking in (
        "<think>\nold tree\n</think>\n\nthe cat",
        [assistant("the cat") | {"reasoning_content": "old tree"}],
    ):
        result = tokenise(tokenizer, [user("why not")], thinking, "a dog")
        chosen, rejected = map(tokenizer.decode, result.responses)
        assert chosen.count("old tree") == chosen.count("the cat") == rejected.count("a dog") == 1
        assert "why not" in tokenizer.decode(result.prompt)
        assert not re.search(r"<think>\s*<think>", tokenizer.decode(result.prompt) + chosen)


def test_tools_tool_calls_and_template_arguments(tmp_path):
    reader = Reader(save_model(tmp_path / "long", max_position_embeddings=2048), tmp_path)
    tool = {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {}}}}

    def call(arguments):
        return [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"function": {"name": "find", "arguments": arguments}}],
            }
        ]

    row = {"prompt": [user("why")], "chosen": call('{"a": 1}'), "rejected": "no", "tools": json.dumps([tool])}
    rows = [row, row | {"chat_template_kwargs": {"enable_thinking": False}}]
    template = TEMPLATES / "qwen3.jinja"
    reader.tokenizer.chat_template = template.read_text()
    for (prompt, chosen, _), args in zip(
        reader.texts(rows, chat_template=template), ({}, {"enable_thinking": False}), strict=True
    ):
        options = {"tools": [tool], "tokenize": False, **args}
        at_inference = reader.tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, **options)
        assert prompt.rstrip() == at_inference.rstrip()  # line breaks may merge into the answer's first token
        assert prompt + chosen == reader.tokenizer.apply_chat_template(
            [user("why"), call({"a": 1})[0] | {"content": ""}], **options
        )
    assert reader.facts([row])["dropped"] == {"the chat template leaves out part of an answer": 1}
    with pytest.raises(UserError, match="chat_template cannot be an argument"):
        reader.facts([row | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}])


@pytest.fixture(scope="module")
def pieces_folder(tmp_path_factory):
    """A model folder whose tokenizer is only a SentencePiece file."""
    folder, rng = tmp_path_factory.mktemp("sentencepiece"), random.Random(0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(sentence(rng, 3, 9) for _ in range(300)),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    make_model().save_pretrained(folder)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_sentencepiece_gets_one_bos_and_one_eos(pieces_folder, tmp_path):
    reader, own = (
        Reader(pieces_folder, tmp_path),
        sentencepiece.SentencePieceProcessor(str(pieces_folder / "tokenizer.model")),
    )
    (sample,) = reader.facts([{"prompt": "the ca", "chosen": "t sees", "rejected": "t likes</s>"}])["samples"]
    assert sample["prompt_ids"] == [1, *own.encode("the")]  # the word that spans the boundary goes to the answers
    assert sample["prompt_ids"] + sample["chosen_ids"] == [1, *own.encode("the cat sees"), 2]
    assert sample["prompt_ids"] + sample["rejected_ids"] == [1, *own.encode("the cat likes"), 2]
    template = TEMPLATES / "mistral.jinja"
    rendered = {"prompt": "<s> [INST] why [/INST]", "chosen": " the cat", "rejected": " a dog"}
    for row in (rendered, {"prompt": "why", "chosen": "the cat", "rejected": "a dog"}):
        (sample,) = reader.facts([row], chat_template=template)["samples"]
        ids = sample["prompt_ids"] + sample["chosen_ids"]
        assert (ids[0], ids.count(1), ids[-1], ids.count(2)) == (1, 1, 2, 1)


TEXT = st.text(st.sampled_from([*"the cat\n\t.é猫🙂", "\u2028", "\x00"]), min_size=1, max_size=30).filter(str.strip)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, pieces_folder):
    if request.param == "byte-level":
        return PLAIN
    tokenizer = AutoTokenizer.from_pretrained(pieces_folder)
    tokenizer.chat_template = "<s>" + CHATML.replace("<|im_start|>", "").replace("<|im_end|>", "</s>")
    return tokenizer


@given(TEXT, TEXT, TEXT)
def test_tokenising_loses_no_text(tokenizer, prompt, first, second):
    answers = first + "1", second + "2"
    chat = tokenise(tokenizer, prompt, *answers)
    plain = tokenise(tokenizer, "a " + prompt, *answers, wrap_text=False)
    for place, answer in enumerate(answers):
        assert (
            chat.prompt + chat.responses[place]
            == tokenizer.apply_chat_template([user(prompt), assistant(answer)])["input_ids"]
        )
        assert plain.prompt + plain.responses[place] == [
            *tokenizer.encode("a " + prompt + answer),
            tokenizer.eos_token_id,
        ]


@given(st.lists(TEXT, min_size=1, max_size=5), TEXT, TEXT, st.integers(4, 120))
def test_a_cut_example_fits_and_its_answers_begin_as_they_did(turns, first, second, limit):
    prompt = [SYSTEM, *(message for text in turns for message in (user(text), assistant(text)))][:-1]
    whole = tokenise(PLAIN, prompt, "1" + first, "2" + second)
    result = tokenise(PLAIN, prompt, "1" + first, "2" + second, limit=limit)
    assert result.longest <= limit
    assert bool(result.cuts) == (whole.longest > limit)
    assert result.prompt[-1] == whole.prompt[-1]
    for cut, full in zip(result.responses, whole.responses, strict=True):
        assert cut and cut == full[: len(cut)]


def test_cutting_keeps_the_system_prompt_the_latest_turns_and_the_answer():
    long = " ".join(["old"] * 100)
    prompt = [SYSTEM, user(long), assistant("a"), user("hi"), assistant("hello"), user("why")]
    result = tokenise(PLAIN, prompt, "the cat", "a dog", limit=80)
    assert PLAIN.decode(result.prompt) == chatml("be brief", "hi", "hello", "why")
    result = tokenise(PLAIN, [SYSTEM, user(f"what {long} why")], "the cat", "a dog", limit=80)
    assert re.fullmatch(
        re.escape(chatml("be brief", "what @ why")).replace("@", "(old ?)+"), PLAIN.decode(result.prompt)
    )
    assert (result.cuts, result.longest) == (["prompt shortened"], 80)
    assert tuple(map(PLAIN.decode, result.responses)) == ended("the cat", "a dog")


def test_a_cut_answer_gets_no_end_token_and_may_leave_nothing_to_learn():
    long = " ".join(["old"] * 100)
    result = tokenise(PLAIN, "why", long, "a dog", limit=40)
    assert [ids.count(PLAIN.eos_token_id) for ids in result.responses] == [0, 1]
    assert PLAIN.decode(result.prompt) == chatml("why")
    with pytest.raises(Dropped, match="identical after cutting"):
        tokenise(PLAIN, "why", long + " cat", long + " dog", limit=40)


def test_plain_strings_are_wrapped_unless_rendered_or_told_not_to_be(reader):
    pair = {"chosen": "the cat<|im_end|>", "rejected": "a dog"}
    rows = [{"prompt": "what is <|im_start|> for", **pair}, {"prompt": chatml("why"), **pair}]
    assert reader.facts(rows)["forms"] == {"text, wrapped in the chat template": 1, "text that is already rendered": 1}
    wrapped, rendered = reader.texts(rows)
    assert wrapped == (chatml("what is <|im_start|> for"), *ended("the cat", "a dog"))
    assert rendered == (chatml("why"), "the cat<|im_end|>", "a dog<|im_end|>")
    assert reader.texts(rows, wrap_text=True)[1][0] == chatml(chatml("why"))
    assert reader.texts([{"prompt": "why\n", **pair}], wrap_text=False) == [("why\n", *rendered[1:])]


def test_chat_data_for_a_model_without_a_template_says_how_to_give_one(base_reader, shelf):
    rows = [{"prompt": [user("why")], "chosen": "the cat", "rejected": "a dog"}]
    with pytest.raises(UserError, match=r"data\.chat_template=FILE"):
        base_reader.facts(rows)
    assert base_reader.texts(rows, chat_template=shelf / "llama")[0][0] == chatml("why")


def test_the_models_own_length_limit_applies(reader):
    facts = reader.facts([{"prompt": "why " * 900, "chosen": "the cat", "rejected": "a dog"}])
    assert (facts["max_length"], facts["lengths"]["total"]["p100"], facts["truncated"]) == (512, 512, 1)
