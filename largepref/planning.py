"""`largepref plan`: which DeepSpeed config a recipe fits under."""

import json
from dataclasses import dataclass
from typing import Any

import psutil

from largepref.config import Config
from largepref.console import quiet_libraries
from largepref.footprint import GIB, Footprint
from largepref.micro_batch_plans import USABLE_MEMORY_FRACTION

_FASTEST_FIRST = ("zero2", "zero3", "zero3_offload", "zero3_nvme")


@dataclass(frozen=True)
class Hardware:
    devices: int
    per_machine: int
    device_gib: float
    host_gib: float | None
    cpu: bool

    @property
    def neighbours(self) -> int:
        return min(self.devices, self.per_machine)

    @property
    def machine_gib(self) -> float:
        return self.host_gib or psutil.virtual_memory().total / GIB


def _option(footprint: Footprint, name: str, hardware: Hardware) -> dict[str, Any]:
    """GiB for one rank, with the micro-batch plan that a run is expected to choose."""
    room = {"device": hardware.device_gib, "host": hardware.machine_gib / hardware.neighbours}
    whole = room["host" if hardware.cpu else "device"] * GIB
    plan = footprint.choose_plan(name, whole)
    table = footprint.table(name, plan, whole)
    return {f"{place}_gib": parts.total() / GIB for place, parts in table.items()} | {
        "parts": {place: {part: count / GIB for part, count in parts.items()} for place, parts in table.items()},
        "fits": all(table[place].total() <= USABLE_MEMORY_FRACTION * gib * GIB for place, gib in room.items()),
        "tokens": footprint.workload.count_tokens(plan),
        "recomputed_layers": plan.recomputed_layers,
        "passes": str(plan),
    }


def plan(config: Config, hardware: Hardware, as_json: bool) -> str:
    with quiet_libraries():
        footprint = Footprint(config, "cpu" if hardware.cpu else "cuda", hardware.devices)
    options = {name: _option(footprint, name, hardware) for name in (*_FASTEST_FIRST, config.deepspeed)}
    fitting = next((name for name in (config.deepspeed, *_FASTEST_FIRST) if options[name]["fits"]), None)
    policy, shown = footprint.policy, options[fitting or config.deepspeed]
    if as_json:
        facts = {"parameters": policy.parameters, "tokens": shown["tokens"], "use": fitting, "configs": options}
        return json.dumps(facts)
    devices = "CPU rank(s)" if hardware.cpu else f"GPU(s) of {hardware.device_gib:g} GiB"
    lines = [
        f"{config.model.name}: {policy.parameters / 1e9:.2f}B parameters, {policy.trained / 1e9:.3g}B trained",
        f"{hardware.devices} {devices}, {hardware.neighbours} to a machine with {hardware.machine_gib:.0f} GiB",
        f"\nEstimated GiB per rank\n{'deepspeed':<16}{'device':>8}{'host':>8}{'disk':>8}  fits",
    ]
    for name, option in options.items():
        sizes = "".join(f"{option[f'{place}_gib']:>8.1f}" for place in ("device", "host", "disk"))
        lines.append(f"{name:<16}{sizes}  {'yes' if option['fits'] else 'no'}")
    lines.append(f"\nUnder {fitting or config.deepspeed}, in passes of {shown['passes']}:")
    for place, parts in shown["parts"].items():
        lines += [f"  {place:<7}{part:<28}{gib:>7.1f}" for part, gib in parts.items()]
    advice = "None fits. Add devices, lower data.max_length, or set model.lora.rank=16."
    return "\n".join([*lines, "", f"Use deepspeed={fitting}" if fitting else advice])
