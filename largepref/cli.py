"""The command line: parse, run, and report a failure as a message."""

import argparse
import base64
import json
import math
import multiprocessing.util
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import largepref
from largepref.config import Config, load_config
from largepref.console import say
from largepref.errors import RunError, Stopped, UserError

# Lazy, so that --help and mistakes do not wait for torch.
lazy from largepref.evaluation import describe
lazy from largepref.export import SHARD_BYTES, export
lazy from largepref.inspection import inspect
lazy from largepref.planning import Hardware, plan

_COMMANDS = {
    "train": "train a model; under the launcher: deepspeed --module largepref train ...",
    "inspect": "show what the model will be trained on; reads no weights",
    "evaluate": "score data.eval with model.name against reference.model",
    "plan": "estimate the memory that a recipe needs; reads no weights",
}
_EXAMPLE = (
    "example: largepref train model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=example:concise output=run"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "largepref", description="Align language models from preferences.", epilog=_EXAMPLE
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=_EXAMPLE, allow_abbrev=False)
        command.add_argument("settings", nargs="*", metavar="RECIPE.yaml | key=value", help="later ones win")
    purpose = "turn a checkpoint into a Hugging Face model"
    export = commands.add_parser("export", help=purpose, description=purpose)
    export.add_argument("source", type=Path, metavar="CHECKPOINT_OR_RUN")
    export.add_argument("target", type=Path, metavar="DIR")
    export.add_argument("--merge", action="store_true", help="add a LoRA adapter into its model's weights")
    export.add_argument("--merge-to", choices=["fp32", "bf16"], default="fp32", help="bf16 rounds small updates away")
    export.add_argument("--shard-gb", type=_positive(float), metavar="GB", help="the size of a shard (default: 2)")
    export.add_argument("--trust-remote-code", action="store_true", help="run Python code that comes with the model")
    inspect = commands.choices["inspect"]
    inspect.add_argument("--samples", type=int, default=3, metavar="N", help="how many examples to show (default: 3)")
    plan = commands.choices["plan"]
    plan.add_argument("--devices", type=_positive(int), default=1, metavar="N", help="on all machines (default: 1)")
    plan.add_argument("--per-machine", type=_positive(int), default=8, metavar="N", help="devices (default: 8)")
    plan.add_argument("--device-memory", type=_positive(float), default=80, metavar="GIB", help="(default: 80)")
    plan.add_argument("--host-memory", type=_positive(float), metavar="GIB", help="of a machine (default: this one's)")
    plan.add_argument("--cpu", action="store_true", help="the ranks run on CPUs")
    for command in (inspect, plan, commands.choices["evaluate"]):
        command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (number := kind(text)) < math.inf:
            raise ValueError(text)
        return number

    return positive


def read_settings(words: Sequence[str]) -> Config:
    if flags := [word for word in words if word.startswith("--")]:
        raise UserError(f"unknown option {flags[0]}; a setting is written key=value, as in optim.lr=1e-6")
    overrides = [word for word in words if "=" in word and not os.path.isfile(word)]  # noqa: PTH113
    return load_config(*(word for word in words if word not in overrides), overrides=overrides)


def _decoded(word: str) -> list[str]:
    """launch/pdsh.sh encodes the arguments, to get them past each machine's shell."""
    if not word.startswith("--encoded="):
        return [word]
    return os.fsdecode(base64.b64decode(word.removeprefix("--encoded="))).split("\0")[:-1]


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command with its options, and its recipes and settings."""
    # The launcher adds --local_rank, and also sets it in the environment.
    words = [word for given in argv if not given.startswith("--local_rank=") for word in _decoded(given)]
    args, rest = _parser().parse_known_args(words)
    return (_parser().parse_args(words), []) if args.command == "export" else (args, args.settings + rest)


def run(argv: Sequence[str]) -> None:
    args, settings = parse(argv)
    if args.command == "export":
        size = int(args.shard_gb * 1e9) if args.shard_gb else SHARD_BYTES
        merge_to = args.merge_to if args.merge else None
        return export(args.source, args.target, merge_to=merge_to, shard_bytes=size, trust=args.trust_remote_code)
    config = read_settings(settings)
    if args.command == "train":
        largepref.train(config)
    elif args.command == "evaluate":
        facts = largepref.evaluate(config)
        if os.environ.get("RANK", "0") == "0":
            print(json.dumps(facts) if args.json else describe(facts))
    elif args.command == "inspect":
        config.require_data()
        print(inspect(config, max(0, args.samples), args.json))
    else:
        hardware = Hardware(args.devices, args.per_machine, args.device_memory, args.host_memory, args.cpu)
        print(plan(config, hardware, args.json))


def main() -> NoReturn:
    code = 0
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        run(sys.argv[1:])
    except Stopped as stop:
        say("largepref:", str(stop))
        code = stop.exit_code
    except RunError as error:
        sys.stderr.write(f"largepref: error: {error}\n")
        code = error.exit_code
    except KeyboardInterrupt:
        code = 130
    except Exception:
        sys.stderr.write(f"largepref: rank {os.environ.get('RANK', 0)} failed:\n{traceback.format_exc()}")
        code = 1
    # os._exit skips the finalizers that unlink named semaphores, such as those of tqdm's lock and of a reward's pool.
    multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit would wait in the process group's destructor for ranks that may never arrive.
    os._exit(code)
