"""Confirm the fast paths against the model's own forward before relying on them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from largepref.errors import UserError, first_line
from largepref.model.architectures import obstacle_to_sharing
from largepref.model.fusions import Fusion, list_fusions
from largepref.model.scorer import Scorer, Scores
from largepref.records import Example

Run = Callable[[Sequence[Example]], Scores]
# For a token's log-prob. The head is given the very same hidden states; a layout changes how they are rounded.
_HEAD_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-3}
_LAYOUT_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}
# Of a whole tensor, relative to its norm. Rounding to bf16 once gives 0.002.
_KERNEL_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.02}
PLAIN_KERNELS = "plain torch"


@torch.no_grad()
def choose_path(scorer: Scorer, run: Run, wanted: str, on_all_ranks: Callable[[bool], bool]) -> str:
    """Switch the scorer to its fastest exact path, and describe it. `run` calls the scorer through its engine."""
    config, dtype = scorer.model.config, scorer.model.dtype
    examples = _probe_examples(config.get_text_config().vocab_size)
    scorer.use("padded", chunked=False)
    expected = run(examples).logps

    if not on_all_ranks(_is_causal(run, examples[0], _HEAD_TOLERANCE[dtype])):
        raise UserError(f"{config.name_or_path} is not a causal language model: its predictions depend on later tokens")
    scorer.use("padded", chunked=True)
    chunked = scorer.head is not None and scorer.model.base_model is not scorer.model
    chunked = chunked and on_all_ranks(
        bool(_measure_errors(run, examples, expected).nanmedian() <= _HEAD_TOLERANCE[dtype])
    )
    obstacle = obstacle_to_sharing(config)
    if wanted != "padded" and not obstacle:
        scorer.use("shared", chunked=chunked)
        if not on_all_ranks(_matches_expected(run, examples, expected, dtype)):
            obstacle = "the shared layout did not reproduce the model's own forward pass"
    if wanted == "shared" and obstacle:
        raise UserError(f"model.layout=shared: {obstacle}; use model.layout=auto")
    scorer.use("padded" if wanted == "padded" or obstacle else "shared", chunked=chunked)
    why = f", because {obstacle}" if obstacle and wanted == "auto" else ""
    return scorer.layout + why + ("" if chunked else "; full logits, because the model has its own kind of head")


def choose_kernels(scorer: Scorer, run: Run, on_all_ranks: Callable[[bool], bool]) -> str:
    """Switch on each fused kernel whose outputs and gradients match the plain path's, and describe the result."""
    dtype = scorer.model.dtype
    passed, failures = [], {}
    for fusion in list_fusions(scorer):
        # Outside the model, so that an error on one rank cannot leave the others waiting in a collective.
        problem = check_fusion(fusion, scorer.device, dtype)
        if on_all_ranks(problem is None):
            passed.append(fusion)
        else:
            failures[fusion.name] = problem or "it failed on another rank"

    examples = _probe_examples(scorer.model.config.get_text_config().vocab_size)
    with torch.no_grad():
        expected = run(examples).logps
        for fusion in passed:
            fusion.set_enabled(True)
        if not on_all_ranks(_matches_expected(run, examples, expected, dtype)):
            for fusion in passed:
                fusion.set_enabled(False)
                failures[fusion.name] = "the fused kernels changed the model's log-probs"
            passed = []

    parts = [f"fused {', '.join(fusion.name for fusion in passed)}"] if passed else []
    parts += [f"plain {name}, as its kernel failed the probe ({problem})" for name, problem in failures.items()]
    return "; ".join(parts) or PLAIN_KERNELS


def check_fusion(fusion: Fusion, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernel cannot be used, if it cannot. The plain path runs in fp32, on the same values."""
    try:
        actual = _run_with_gradients(fusion, True, device, dtype)
        expected = _run_with_gradients(fusion, False, device, dtype)
    except Exception as error:  # Triton, its C compiler and the driver each raise their own
        return f"{type(error).__name__}: {first_line(error)}"
    for kind in ("output", "gradient"):
        pairs = zip(actual[kind], expected[kind], strict=True)
        relative_error = torch.stack([(fused - plain).norm() / plain.norm() for fused, plain in pairs]).max().item()
        if not relative_error <= _KERNEL_TOLERANCE[dtype]:
            return f"its {kind} has a relative error of {relative_error:.2g}"
    return None


@torch.enable_grad()
def _run_with_gradients(
    fusion: Fusion, fused: bool, device: torch.device, dtype: torch.dtype
) -> dict[str, Sequence[Tensor]]:
    generator = torch.Generator(device).manual_seed(0)
    inputs: list[Tensor] = []

    def make_input(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device=device).to(dtype)
        inputs.append((values if fused else values.float()).requires_grad_())
        return inputs[-1]

    outputs = fusion.run(fused, make_input)
    upstream = [torch.randn(output.shape, generator=generator, device=device).to(output.dtype) for output in outputs]
    grads = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
    return {"output": outputs, "gradient": [grad for grad in grads if grad is not None]}


def _measure_errors(run: Run, examples: Sequence[Example], expected: Tensor) -> Tensor:
    """[responses, tokens], NaN past each response's end. A NaN log-prob is an infinite error."""
    errors = (run(examples).logps - expected).abs().nan_to_num(torch.inf)
    return errors.masked_fill((expected == 0) | expected.isnan(), torch.nan)


def _matches_expected(run: Run, examples: Sequence[Example], expected: Tensor, dtype: torch.dtype) -> bool:
    """By response, as a mean over all would hide one that sees the wrong context."""
    return bool(_measure_errors(run, examples, expected).nanmean(1).max() <= _LAYOUT_TOLERANCE[dtype])


def _probe_examples(vocabulary: int) -> list[Example]:
    generator = np.random.default_rng(0)

    def tokens(count: int) -> np.ndarray:
        return generator.integers(vocabulary // 4, vocabulary // 2, count, dtype=np.int32)

    return [Example(0, tokens(5), (tokens(9), tokens(11))), Example(1, tokens(3), (tokens(12), tokens(8)))]


def _is_causal(run: Run, example: Example, tolerance: float) -> bool:
    """Two responses that begin alike must get the same log-probs there. Otherwise padding would leak in."""
    first, second = example.responses
    logps = run([Example(0, example.prompt, (np.concatenate([first, first]), np.concatenate([first, second])))]).logps
    return not (logps[0] - logps[1])[: len(first)].abs().median() > tolerance
