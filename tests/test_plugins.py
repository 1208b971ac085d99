import importlib
import sys

from largepref.plugins import load_function


def test_a_file_has_its_own_name_unless_another_module_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    functions = []
    for value, name in enumerate(["a/own_name.py", "b/own_name.py", "b/json.py", "b/dotted.name.py"]):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"def get_value():\n    return {value}\n")
        functions.append(load_function("loss.type", f"{path}:get_value"))
    assert functions[0].__module__ == "own_name"
    assert [sys.modules[function.__module__].get_value() for function in functions] == [0, 1, 2, 3]
    assert hasattr(sys.modules["json"], "loads")


def test_a_module_that_is_already_imported_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "imported_first.py").write_text("def check():\n    pass\n")
    module = importlib.import_module("imported_first")
    load_function("loss.type", f"{tmp_path}/imported_first.py:check")
    assert sys.modules["imported_first"] is module
