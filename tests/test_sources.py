"""Files as people save them, where they keep them, and what is reported about them."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections import Counter
from compression import zstd

import datasets
import pytest
from reading import chatml, ended
from tiny import chat_pairs, write_jsonl

from largepref import UserError
from largepref.data import build, formats
from largepref.data.order import Order
from largepref.data.rows import MAX_CHARACTERS
from largepref.inputs import read_inputs
from largepref.inspection import inspect

ROWS = [
    {"prompt": 'two\nlines, "quoted"; é', "chosen": "007", "rejected": "NA"},
    {"prompt": "when", "chosen": "2024-01-05", "rejected": " 1.50"},
]
EXPECTED = [(chatml(row["prompt"]), *ended(row["chosen"], row["rejected"])) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "chosen", "rejected"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def save(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a [1].JSON", JSONL.rstrip()),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        (
            "a.jsonl",
            "\n".join(json.dumps(row | {"meta": extra}) for row, extra in zip(ROWS, [1, {"a": []}], strict=True)),
        ),
        ("a.jsonl", JSONL.replace('"chosen"', '"Chosen "', 1)),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())),
        ("a.json.zst", zstd.compress(json.dumps(ROWS).encode())),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())),
        ("a.csv.bz2", bz2.compress(table().encode())),
        ("a.csv", "\ufeff" + table().replace("\n", "\r\n")),
        ("a.csv", "sep=;\n" + table(";") + ";;\n\n"),
        ("a.tsv", table("\t")),
        ("a.csv", "Prompt, answers and more,,\n\n" + table(header=(" Prompt", "CHOSEN ", "Rejected Response"))),
        ("a.csv", table(rows=ROWS[:1]) + table(rows=ROWS[1:])),
        ("a.csv", table(rows=[row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS])),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_file_as_it_was_saved_gives_the_clean_tokens(reader, tmp_path, name, content):
    assert reader.texts(save(tmp_path, name, content)) == EXPECTED


def test_an_array_is_read_across_blocks(monkeypatch):
    monkeypatch.setattr(formats, "MAX_CHARACTERS", 150)
    rows = list(formats.read_json(io.StringIO(json.dumps(ROWS * 20, indent=1)), "["))
    assert [(row.line, row.cells) for row in rows] == [(2 + 5 * place, row) for place, row in enumerate(ROWS * 20)]


def test_parquet_and_saved_data_sets(reader, tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=data, test=data.select([1])).save_to_disk(tmp_path / "two")
    for name in ("a.parquet", "one", "two", "two:train"):
        assert reader.texts(tmp_path / name) == EXPECTED
    assert reader.texts({"path": tmp_path / "two", "split": "test"}) == EXPECTED[1:]
    with pytest.raises(UserError, match=r"splits of .* \(train, test\)"):
        reader.facts(tmp_path / "two:dev")


def test_a_hub_id_is_loaded_with_its_split(reader, tmp_path, monkeypatch):
    """No hub is reached: `datasets` loads a folder that is laid out as a data set's repository."""
    save(tmp_path, "repo/train.jsonl", json.dumps(ROWS[0]))
    save(tmp_path, "repo/test.jsonl", json.dumps(ROWS[0] | {"chosen": "other"}))
    load = datasets.load_dataset

    def from_folder(name, subset, split):
        assert (name, subset) == ("org/prefs", None)
        return load(str(tmp_path / "repo"), split=split, cache_dir=str(tmp_path / "hub"))

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert reader.texts("org/prefs") == EXPECTED[:1]
    assert reader.texts("org/prefs:test")[0][1] == ended("other")[0]


def test_folders_and_globs(reader, tmp_path):
    save(tmp_path, "data/train-1.csv", table(rows=ROWS[1:]))
    save(tmp_path, "data/train-0.jsonl", json.dumps(ROWS[0]))
    save(tmp_path, "data/._train-0.jsonl", b"\x00")
    assert reader.texts(tmp_path / "data") == reader.texts(tmp_path / "data/train-*") == EXPECTED
    save(tmp_path, "data/test.jsonl", JSONL)
    with pytest.raises(UserError, match="several splits"):
        reader.facts(tmp_path / "data")
    assert reader.texts(tmp_path / "data:train") == EXPECTED


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "chosen": "b"', "not valid JSON"),
        ('{"prompt": "a", "chosen": "b"}', "the row has no rejected"),
        ('{"chosen": "a b", "rejected": "a c"}', "the row has no prompt"),
        ('{"prompt": "a", "chosen": 1, "rejected": 0}', "chosen must be text or messages, not int"),
        ('{"prompt": [{"role": "boss", "content": "a"}], "chosen": "b", "rejected": "c"}', "unknown role 'boss'"),
        ('{"prompt": "a", "chosen": "\\ud83d", "rejected": "c"}', "not valid UTF-8"),
        ('{"prompt": "caf\xe9", "chosen": "b", "rejected": "c"}', "not valid UTF-8"),
        ('{"prompt": "a", "chosen": "b", "Chosen": "d", "rejected": "c"}', "two columns"),
        ('"text"', "must be an object"),
        ('{"a": ' + "[" * 70 + "]" * 70 + "}", "limit of 64 levels"),
        ('{"a": ' + "[" * 100_000, "limit of 64 levels"),
        ('{"prompt": "' + "a" * MAX_CHARACTERS + '"}', "limit of 4,000,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_row_stops_the_run_unless_skipped(reader, tmp_path, line, message):
    path = save(tmp_path, "a.jsonl", JSONL.encode() + b"\n" + line.encode("latin-1") + b"\n" + JSONL.encode())
    with pytest.raises(UserError, match=rf"a\.jsonl, line 4: .*{message}"):
        reader.facts(path)
    facts = reader.facts(path, skip_broken_rows=True)
    assert (facts["rows"], facts["examples"], facts["dropped"]) == (5, 4, {"broken row": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table() + "a,b,c,d\n", "line 5: the row has 4 cells, but the header has 3"),
        ("a.csv", table() + 'a,"b,c\nd,e,f\n', "line 5: not valid CSV"),
        ("a.csv", table().encode("utf-16"), "save it as UTF-8"),
        ("a.json", json.dumps(ROWS, indent=1)[:-1], "ends before its JSON array does"),
        ("a.json", json.dumps(ROWS, indent=1).replace('"when"', "when"), "line 8: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot read"),
        ("a.parquet", b"not parquet", "cannot read"),
        ("a.xlsx", b"", "must be a .jsonl"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_broken_file_names_the_cause(reader, tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        reader.facts(save(tmp_path, name, content))


def test_workers_keep_the_order_and_report_the_first_broken_row(reader, tmp_path):
    rows = chat_pairs(700)
    assert reader.texts(rows, workers=2) == [
        (chatml(row["prompt"][0]["content"]), *ended(row["chosen"][0]["content"], row["rejected"][0]["content"]))
        for row in rows
    ]
    rows[450] = rows[650] = {"prompt": "a"}
    with pytest.raises(UserError, match="line 451:"):
        reader.facts(rows, workers=2)


def test_the_cache_is_reused_until_its_inputs_change(reader, tmp_path, monkeypatch):
    builds, tasks = [], build._tasks
    monkeypatch.setattr(build, "_tasks", lambda *args: builds.append(1) or tasks(*args))
    path = save(tmp_path, "a.jsonl", JSONL)
    reader.facts(path)
    reader.facts(save(tmp_path, "moved.jsonl", JSONL), shuffle=False)
    assert len(builds) == 1
    (tokens,) = tmp_path.glob("cache/tokens/*/tokens")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert reader.texts(path) == EXPECTED
    assert reader.texts(save(tmp_path, "a.jsonl", JSONL.replace("007", "008")))[0][1].startswith("008")
    reader.facts(path, max_length=20)
    reader.facts(path, chat_template=save(tmp_path, "t.jinja", reader.tokenizer.chat_template.replace("\n", ": ")))
    assert len(builds) == 5


def test_weights_set_how_often_an_epoch_takes_each_example(reader, tmp_path):
    paths = [write_jsonl(tmp_path / f"{seed}.jsonl", chat_pairs(10, seed)) for seed in range(3)]
    config = reader.config(
        [{"path": path, "weight": weight} for path, weight in zip(paths, [1, 2.5, 0.3], strict=True)]
    )
    (epoch,) = Order(read_inputs(config).data.train, config).steps()
    counts = Counter(epoch.tolist())
    assert [sorted(counts[10 * source + k] for k in range(10)) for source in range(3)] == [
        [1] * 10, [2] * 5 + [3] * 5, [0] * 7 + [1] * 3,
    ]  # fmt: skip


def test_a_held_out_share_has_no_prompt_in_common_with_the_rest(reader):
    rows = [row | {"prompt": f"question {place % 20}"} for place, row in enumerate(chat_pairs(100))]
    data = read_inputs(reader.config(rows, eval_split=0.2)).data
    train, held = ({tuple(split.store[index].prompt) for index in split.indices} for split in (data.train, data.eval))
    assert (len(data.train), len(data.eval), len(train), len(held), train & held) == (80, 20, 16, 4, set())


def test_inspect_reports_what_is_wrong_with_the_data(reader, tmp_path):
    pair = {"prompt": "why \x1b[2J", "chosen": "the old cat", "rejected": "a"}
    rows = [pair, pair, pair | {"chosen": "a", "rejected": "the old cat"}, pair | {"prompt": "how"}]
    held_out = write_jsonl(tmp_path / "eval.jsonl", [pair | {"chosen": "b"}, pair | {"prompt": "new"}])
    facts = reader.facts(rows, eval=held_out)
    assert (facts["duplicates"], facts["contradictions"], facts["eval_overlap"], facts["chosen_longer"]) == (
        1,
        3,
        1,
        0.75,
    )
    text = inspect(reader.config(rows, eval=held_out), 1, as_json=False)
    assert "⟦the old cat<|im_end|>\n⟧" in text
    assert "why \\x1b[2J" in text
    assert "1 of them have a prompt that is also in the training data" in text


def test_a_split_or_subset_is_never_ignored(reader, tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "one")
    with pytest.raises(UserError, match="has no splits"):
        reader.facts(tmp_path / "one:test")
    for name in ("train.jsonl", "train_2.jsonl", "train_sft.jsonl"):
        save(tmp_path, f"data/{name}", JSONL)
    assert reader.facts(tmp_path / "data:train")["rows"] == 4
    with pytest.raises(UserError, match="subset is for hub data sets"):
        reader.facts({"path": tmp_path / "data", "subset": "helpful"})


@pytest.mark.parametrize(("header", "space"), [("prompt, chosen, rejected", ""), ("prompt,chosen,rejected", " ")])
def test_a_space_after_a_separator_is_text_unless_the_header_has_them(reader, tmp_path, header, space):
    (tmp_path / "typed.csv").write_text(f"{header}\nwhy, a cat, the dog\n")
    expected = [{"prompt": "why", "chosen": f"{space}a cat", "rejected": f"{space}the dog"}]
    assert reader.texts(tmp_path / "typed.csv") == reader.texts(expected)


def test_the_example_data_comes_with_the_package(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert reader.facts("example:concise")["examples"] > 20


def test_a_list_of_responses_is_not_taken_for_a_ranking(reader):
    with pytest.raises(UserError, match="order may mean nothing"):
        reader.facts([{"prompt": "why", "response": ["a cat", "a dog"]}])
