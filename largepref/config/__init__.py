"""The settings of every command. Nothing here imports torch, so that mistakes are reported at once."""

from largepref.config.load import load_config
from largepref.config.schema import Config

__all__ = ["Config", "load_config"]
