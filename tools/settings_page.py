"""Print docs/settings.md, from the schema."""

from pydantic import BaseModel
from pydantic_core import to_json

from largepref.config.explain import LOSSES, settings

_INTRODUCTION = """# Settings

Defaults come first, then recipes from left to right, then `key=value`. A list or a block is written as in YAML:
`'optim.betas=[0.9, 0.95]'`. This page is made by `python tools/settings_page.py`.

| Key | Default | Meaning |
|---|---|---|
"""


def page() -> str:
    rows: dict[tuple[str, str, str], list[str]] = {}
    loss_names = {section: name for name, section in LOSSES.items()}
    for key, section, field in settings():
        if field.description and not key.startswith(("data.eval.", "data.train.columns.")):
            default = field.get_default(call_default_factory=True)
            shown = "required" if field.is_required() else f"`{to_json(default).decode()}`"
            name = key.replace("data.train.", "data.train[].").replace("online.reward.", "online.reward[].")
            losses = rows.setdefault((name, "" if isinstance(default, BaseModel) else shown, field.description), [])
            losses += [loss_names[section]] if section in loss_names else []
    return _INTRODUCTION + "".join(
        f"| `{name}`" + f" ({', '.join(losses)})" * bool(losses) + f" | {default} | {meaning} |\n"
        for (name, default, meaning), losses in rows.items()
    )


if __name__ == "__main__":
    print(page(), end="")
