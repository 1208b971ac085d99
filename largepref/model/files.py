"""Find a model's config, tokenizer and weight files, on the hub or in a folder, without loading the weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from largepref.errors import UserError, first_line
from largepref.files import digest_files

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelFiles:
    key: str  # the setting that named the model
    name: str
    trust_remote_code: bool

    @contextmanager
    def reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except MemoryError, UserError:
            raise
        except Exception as error:  # the hub, JSON, tokenizers and safetensors each raise their own
            if "trust_remote_code" in str(error):
                advice = "if you trust it, set model.trust_remote_code=true (to export: --trust-remote-code)"
                raise UserError(f"{self.key}: {self.name} comes with code of its own; {advice}") from error
            raise UserError(f"{self.key}: cannot read the {part} of {self.name}: {first_line(error)}") from error

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """The adapter's config, if the name is that of an adapter."""
        folder = Path(self.name)
        if not folder.is_dir() and (folder.exists() or self.name.startswith((".", "/")) or self.name.count("/") > 1):
            raise UserError(f"{self.key}: {self.name} is not a folder or a hub id")
        with self.reading("config"):
            if path := self.find("adapter_config.json"):
                return json.loads(path.read_bytes())
            if self.find("config.json"):
                return None
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UserError(f"{self.key}: no model was found at {self.name}: it has no config.json{hint}")

    @cached_property
    def base(self) -> ModelFiles:
        """The model that an adapter is for; otherwise this one."""
        if not self.adapter:
            return self
        name = str(self.adapter.get("base_model_name_or_path"))
        if Path(name).resolve() == Path(self.name).resolve():
            raise UserError(f"{self.key}: the adapter {self.name} names its own folder as its model; separate the two")
        return replace(self, name=name)

    @cached_property
    def config(self) -> PreTrainedConfig:
        if self.adapter:
            return self.base.config
        with self.reading("config"):
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        remote = self.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        if config.is_encoder_decoder or not (remote or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
            raise UserError(f"{self.key}: {self.name} is a {config.model_type} model, not a causal language model")
        if getattr(config, "quantization_config", None):
            raise UserError(f"{self.key}: {self.name} is quantized; give the model's full-precision weights")
        return config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.adapter and not self.find("tokenizer_config.json"):
            return self.base.tokenizer()
        with self.reading("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{self.key}: {self.name} has no tokenizer files")
        return tokenizer

    def find(self, filename: str) -> Path | None:
        path = cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def own_code(self) -> list[Path]:
        """The Python files that a model with remote code needs beside its weights."""
        if not (self.trust_remote_code and getattr(self.config, "auto_map", None)):
            return []
        return sorted(Path(cached_file(self.name, "config.json")).parent.glob("*.py"))

    def weights(self) -> list[Path]:
        """The weight files, downloaded if need be."""
        filenames = ("adapter_model.safetensors",) if self.adapter else _WEIGHT_FILES
        with self.reading("weights"):
            for filename in filenames:
                if self.find(filename):
                    names = [filename]
                elif index := self.find(f"{filename}.index.json"):
                    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                else:
                    continue
                paths = [Path(cached_file(self.name, name)) for name in names]
                for path in paths:
                    if path.suffix == ".safetensors":
                        safe_open(path, "pt")  # checks the header against the file's size
                return paths + self.base.weights() if self.adapter else paths
        raise UserError(f"{self.key}: {self.name} has no weights ({' or '.join(filenames)})")

    def fingerprint(self) -> str:
        """Changes when the weights or the config do, even at the same path."""
        configs = filter(None, (self.find("adapter_config.json"), self.base.find("config.json")))
        return digest_files([*configs, *self.weights()])
