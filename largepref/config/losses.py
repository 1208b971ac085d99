"""Each loss has only the keys that it uses, and declares what it needs."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, Tag

from largepref.config.base import Location, Section

# What is taken from a row of data: every answer; the best and the worst; the best; or none.
Reading = Literal["preferences", "labels", "answers", "prompts"]


class Loss(Section):
    reads: ClassVar[Reading] = "preferences"
    online: ClassVar[Literal["never", "optional", "always"]] = "optional"
    uses_reference: ClassVar[bool] = True
    type: str

    @property
    def needs_reference(self) -> bool:
        return self.uses_reference

    @property
    def name(self) -> str:
        return self.type.rpartition(":")[2]


class PairLoss(Loss):
    beta: PositiveFloat = 0.1
    """Scale of the implicit reward. With a reference, higher keeps the policy nearer to it."""
    nll_weight: NonNegativeFloat = 0.0
    """The weight of an added negative log-likelihood of the chosen answer (RPO)."""


class RatioLoss(PairLoss):
    ld_alpha: float = Field(default=1.0, ge=0, le=1)
    """The weight of an answer's tokens past the shorter answer's length (LD-DPO)."""


class GapLoss(RatioLoss):
    length_normalize: bool = False
    """Divide each answer's log-ratio by its length."""


class Dpo(GapLoss):
    type: Literal["dpo"] = "dpo"
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of labels assumed to be flipped."""


class Robust(GapLoss):
    type: Literal["robust"] = "robust"
    label_smoothing: float = Field(default=0.1, ge=0, lt=0.5)
    """The share of labels assumed to be flipped."""


class Ipo(GapLoss):
    type: Literal["ipo"] = "ipo"


class Hinge(GapLoss):
    type: Literal["hinge"] = "hinge"


class ApoZero(RatioLoss):
    type: Literal["apo_zero"] = "apo_zero"


class ApoDown(RatioLoss):
    type: Literal["apo_down"] = "apo_down"


class Simpo(PairLoss):
    uses_reference = False
    type: Literal["simpo"] = "simpo"
    beta: PositiveFloat = 2.0
    """Scale of the reward, an answer's mean log-prob."""
    gamma: NonNegativeFloat = 1.0
    """The margin that the chosen reward should clear. The authors' code takes gamma/beta."""


class Cpo(PairLoss):
    uses_reference = False
    type: Literal["cpo"] = "cpo"
    nll_weight: NonNegativeFloat = 1.0
    """The paper's alpha."""


class Orpo(PairLoss):
    uses_reference = False
    type: Literal["orpo"] = "orpo"
    beta: PositiveFloat = 0.1
    """The weight of the odds-ratio term: the paper's lambda."""
    nll_weight: NonNegativeFloat = 1.0
    """The weight of the chosen answer's negative log-likelihood."""


class Custom(RatioLoss):
    type: Location
    reference: bool = True
    """Whether the function needs the reference's log-probs."""
    args: dict[str, Any] = Field(default_factory=dict)
    """More keyword arguments for the function."""

    @property
    def needs_reference(self) -> bool:
        return self.reference


class Kto(Loss):
    reads, online = "labels", "never"
    type: Literal["kto"] = "kto"
    beta: PositiveFloat = 0.1
    """Scale of the implicit reward. With a reference, higher keeps the policy nearer to it."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of a good answer."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of a bad answer."""


class Sft(Loss):
    reads, online, uses_reference = "answers", "never", False
    type: Literal["sft"] = "sft"


class ClippedLoss(Loss):
    online = "always"
    clip_low: float = Field(default=0.2, ge=0, lt=1)
    """A worse sample's token is pushed no lower than 1 - clip_low times its probability when sampled."""
    clip_high: NonNegativeFloat = 0.28
    """A better sample's token is pushed no higher than 1 + clip_high times its probability when sampled."""


class Dapo(ClippedLoss):
    uses_reference = False
    type: Literal["dapo"] = "dapo"
    overlong_buffer: NonNegativeInt | None = None
    """Over so many last tokens of `online.max_new_tokens`, the reward falls by 1. Default: a fifth; 0 is off."""


class ClippedDpo(ClippedLoss):
    type: Literal["clipped_dpo"] = "clipped_dpo"
    beta: PositiveFloat = 5.0
    """Scale of the reward, an answer's mean log-ratio."""


CUSTOM = "FILE.py:FUNCTION"


def _tag(loss: Any) -> str:
    name = str(loss.get("type", "dpo") if isinstance(loss, dict) else getattr(loss, "type", "dpo"))
    return CUSTOM if ":" in name else name


LossConfig = Annotated[
    Annotated[Dpo, Tag("dpo")]
    | Annotated[Ipo, Tag("ipo")]
    | Annotated[Simpo, Tag("simpo")]
    | Annotated[Robust, Tag("robust")]
    | Annotated[Hinge, Tag("hinge")]
    | Annotated[ApoZero, Tag("apo_zero")]
    | Annotated[ApoDown, Tag("apo_down")]
    | Annotated[Cpo, Tag("cpo")]
    | Annotated[Orpo, Tag("orpo")]
    | Annotated[Kto, Tag("kto")]
    | Annotated[Sft, Tag("sft")]
    | Annotated[Dapo, Tag("dapo")]
    | Annotated[ClippedDpo, Tag("clipped_dpo")]
    | Annotated[Custom, Tag(CUSTOM)],
    Discriminator(_tag),
]
