"""Everything that is known, and checked, before any weights load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from transformers import PreTrainedTokenizerBase

from largepref.config import Config
from largepref.config.losses import Custom
from largepref.data import report
from largepref.data.order import Order
from largepref.data.pack import pack
from largepref.data.prepare import Data, Split
from largepref.data.store import TokenStore
from largepref.engine.ranks import Ranks
from largepref.errors import UserError
from largepref.files import digest
from largepref.inputs import read_inputs
from largepref.losses.pairs import check_custom
from largepref.micro_batch_plans import TOKEN_BUDGET, Workload, describe_workload
from largepref.model.architectures import rope_switch_length, router_loss_weight
from largepref.model.files import ModelFiles
from largepref.plugins import source_digest
from largepref.records import Example, Layout, MicroBatch
from largepref.specs import ModelSpec, check_model, check_movable, frozen_spec, policy_spec


@dataclass(frozen=True)
class Job:
    config: Config
    ranks: Ranks
    tokenizer: PreTrainedTokenizerBase
    policy: ModelSpec
    reference: ModelSpec | None
    data: Data
    order: Order
    fixed_token_budget: int | None
    token_budget: int  # if it is not fixed, a default until the run has measured its memory
    fingerprints: dict[str, str]  # of the weights, by the model's name
    loss_code: str | None  # names the file of the user's own loss
    day: date  # that the chat template prints

    @property
    def trains_adapter(self) -> bool:
        return bool(self.config.model.lora or self.policy.files.adapter)

    @property
    def reference_shares_weights(self) -> bool:
        """Whether the reference is the policy with its starting adapter."""
        return bool(self.trains_adapter and self.reference and self.reference.files.name == self.policy.files.name)

    @property
    def router_loss_weight(self) -> float:
        weight = self.config.model.router_loss
        return router_loss_weight(self.policy.files.config) if weight is None else weight

    def get_workload(self, layout: Layout) -> Workload:
        store = self.data.train.store
        sampled = self.config.online.max_new_tokens if self.config.online else 0
        longest = store.longest + sampled
        if layout == "shared":
            largest = store.largest + 2 * sampled
        else:
            largest = 2 * longest if sampled else store.largest_padded
        response_count = self.config.sample_count if sampled else int(store.examples["responses"].max())
        return describe_workload(self.config, self.ranks.size, layout, longest, largest, response_count)

    def micro_batches(self, examples: Sequence[Example], layout: Layout) -> list[MicroBatch]:
        """This rank's share of the examples."""
        return pack(examples, layout, self.token_budget, self.ranks.size)[self.ranks.rank]


def plan_job(config: Config, ranks: Ranks, day: date, *, training: bool = True) -> Job:
    """A mistake on any rank raises a `UserError` on all of them."""
    with ranks.failing_together():
        if isinstance(config.loss, Custom):
            check_custom(config.loss)
        inputs = read_inputs(config, day)
        splits = [split for split in (inputs.data.train, inputs.data.eval) if split is not None]
        stores = [_usable(split, inputs.data, config).store for split in splits]
        order = Order(inputs.data.train, config)
        if training:
            policy = policy_spec(config, inputs.policy, ranks, order)
        else:
            policy = frozen_spec(config, inputs.policy, ranks.rank, inputs.tokenizer)
        reference = frozen_spec(config, inputs.reference, ranks.rank, inputs.tokenizer) if inputs.reference else None
        models = [spec.files for spec in (policy, reference) if spec]
        if reference and config.reference.sync_every:
            check_movable(config, policy, reference)
        for model in models:
            check_model(model, config, max(store.highest_token for store in stores))
    if len(set(ranks.gather(digest([store.key for store in stores])))) > 1:
        raise UserError("data.train: the data or the tokenizer differs between the machines of this job")
    fixed_token_budget = _get_fixed_token_budget(config, stores, models)
    distinct = {files.name: files for model in models for files in (model, model.base)}
    return Job(
        config=config,
        ranks=ranks,
        tokenizer=inputs.tokenizer,
        policy=policy,
        reference=reference,
        data=inputs.data,
        order=order,
        fixed_token_budget=fixed_token_budget,
        token_budget=fixed_token_budget or TOKEN_BUDGET[ranks.device.type],
        fingerprints=ranks.from_first(lambda: {name: files.fingerprint() for name, files in distinct.items()}),
        loss_code=source_digest(config.loss.type),
        day=day,
    )


def _get_fixed_token_budget(config: Config, stores: list[TokenStore], models: list[ModelFiles]) -> int | None:
    sampled = config.online.max_new_tokens if config.online else 0
    if max(store.longest for store in stores) + sampled > min(rope_switch_length(m.config) or math.inf for m in models):
        return 1  # one example a pass, or its log-probs would depend on its neighbours
    return config.train.token_budget


def _usable(split: Split, data: Data, config: Config) -> Split:
    if not len(split):
        what = {"prompts": "prompts", "preferences": "pairs"}.get(config.reads, "answers")
        raise UserError(
            "\n  ".join([f"{split.key} has no usable {what}:", *(text for _, text in report.summary(data))])
        )
    if config.reads == "preferences" and (unpaired := split.store.examples["responses"] == 1).any():
        raise UserError(
            f"{split.place_of(unpaired.argmax())} has one labelled answer, but loss.type={config.loss.type} needs "
            "pairs. Such data is for loss.type=kto."
        )
    return split
