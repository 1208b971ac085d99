"""Examples in, token log-probs out."""

from collections import Counter
from collections.abc import Callable, Sequence
from inspect import getmodule
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from largepref.kernels import attention
from largepref.kernels.compiled import CompiledSoftmax
from largepref.model.architectures import SHARING, attention_of, logit_transform
from largepref.model.attention import SHARED_ATTENTION
from largepref.model.batch import collate
from largepref.model.head import ChunkedHead
from largepref.model.layers import compile_layer, layers_of, recompute, skip_unscored
from largepref.records import Example, Layout, MicroBatchPlan

# Under ZeRO-3 a rank with nothing to do must still make the pass that the others make.
_FILLER = Example(-1, np.zeros(2, np.int32), (np.zeros(2, np.int32),), (0.0,))


class Scores(NamedTuple):
    logps: Tensor  # [responses, tokens in the longest] in fp32, zero past each response's end
    router_loss: Tensor | None  # a mixture of experts' balancing loss, if asked for


class Scorer(nn.Module):
    """A causal LM that gives each response token's log-prob, from one pass over all the responses."""

    def __init__(self, model: PreTrainedModel, device: torch.device, *, compiled: bool = False) -> None:
        super().__init__()
        self.model, self.device = model, device
        head = model.get_output_embeddings()
        self.head = ChunkedHead(head, *logit_transform(model.config)) if isinstance(head, nn.Linear) else None
        self.own_attention = attention_of(model.config)
        self.layout: Layout = "padded"
        self.chunked, self.temperature = False, 1.0
        self.balancing_loss = getattr(getmodule(type(model)), "load_balancing_loss_func", None)
        # For good, training included: this is what turns off every kind of dropout and router noise.
        self.eval()
        self.attention_kernel: Callable[..., Tensor] = attention.attend
        self.is_compiled = compiled
        self._prepare_layers()
        self._layer_forwards = {layer: layer.forward for layer in layers_of(model)}
        self.layer_count = len(self._layer_forwards)

    def use(self, layout: Layout, *, chunked: bool) -> None:
        if layout != self.layout:
            self.model.set_attn_implementation(SHARED_ATTENTION if layout == "shared" else self.own_attention)
        self.layout, self.chunked = layout, chunked

    def forward(self, examples: Sequence[Example], with_router_loss: bool = False, **decoding: Any) -> Any:
        """Gives `Scores`. Sampling from shards passes the model's own inputs, as ZeRO-3 prefetches only from here."""
        if decoding:
            return self.model(**decoding)
        batch = collate(examples or [_FILLER], self.layout, self.device)
        options: dict[str, Any] = {"use_cache": False}
        if self.balancing_loss:
            options["output_router_logits"] = with_router_loss
        if self.layout == "shared":
            options["attention_kernel"] = self.attention_kernel
        if self.head and self.chunked:
            output = self.model.base_model(**batch.inputs, **options)
            logps = self.head(output[0].flatten(0, 1).index_select(0, batch.scored), batch.targets, self.temperature)
        else:
            output = self.model(**batch.inputs, **options)
            logits = output.logits.flatten(0, 1)[batch.scored]
            logps = -nn.functional.cross_entropy(logits.float() / self.temperature, batch.targets, reduction="none")
        table = logps.new_zeros(batch.shape).put(batch.places, logps)
        router_loss = None
        if with_router_loss and self.balancing_loss and (routes := output.router_logits):
            top = self.model.config.get_text_config().num_experts_per_tok
            router_loss = self.balancing_loss(routes, routes[0].shape[-1], top, batch.real)
        return Scores(table if examples else table[:0], router_loss)

    def separate_layers(self) -> list[nn.Module]:
        """The layers that can be gathered and reduced as one unit, as they share no parameter with another."""
        uses = Counter(id(parameter) for _, parameter in self.model.named_parameters(remove_duplicate=False))
        return [
            layer
            for layer in layers_of(self.model)
            if all(uses[id(parameter)] == 1 for parameter in layer.parameters())
        ]

    def apply_plan(self, plan: MicroBatchPlan, wrap_layer: Callable[..., Any] | None = None) -> None:
        """The first layers are the recomputed ones, as the last ones' activations are freed soonest."""
        separate = self.separate_layers()
        for index, (layer, own_forward) in enumerate(self._layer_forwards.items()):
            forward = wrap_layer(own_forward) if wrap_layer else own_forward
            # Selective checkpointing needs the same operators twice, and ZeRO-3's gathers inside a layer differ.
            recomputed = recompute(forward, keep_attention=plan.keeps_attention and layer in separate)
            layer.forward = recomputed if index < plan.recomputed_layers else forward
        if self.head:
            self.head.keeps_logits = plan.keeps_logits

    def _prepare_layers(self) -> None:
        layers, separate = layers_of(self.model), self.separate_layers()
        if self.is_compiled and self.head:
            self.head.softmax_class = CompiledSoftmax
        for layer in layers:
            # A router's balancing loss takes every position of every layer.
            if layer is layers[-1] and self.model.config.model_type in SHARING and not self.balancing_loss:
                skip_unscored(layer)
            elif self.is_compiled and layer in separate:
                compile_layer(layer)
