"""The decoder against transformers' `generate`, and against each model's own forward pass."""

import numpy as np
import pytest
import torch
from test_model import CPU, PADDED, SHARED
from tiny import make_model

from largepref.model import decoder
from largepref.model.architectures import own_attention
from largepref.model.scorer import Scorer
from largepref.records import Decoding, Example, Request

REQUESTS = [Request(np.random.default_rng(n).integers(4, 400, n, dtype=np.int32), (n,)) for n in (9, 2, 6)]
ENDS = tuple(range(4, 400, 12))  # so that samples end at different times
KINDS = {kind: shape for kind, shape in (SHARED | PADDED).items() if kind != "roberta"}


def loaded(kind):
    model = make_model(kind, **KINDS[kind])
    if model._supports_sdpa and not own_attention(model.config):
        model.set_attn_implementation("sdpa")
    return model


def sample(model, requests, decoding, run=None):
    return decoder.decode(model, run or model, requests, decoding, CPU, bool)


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_has_the_log_probs_of_the_models_own_forward_pass(kind):
    model = loaded(kind)
    groups = sample(model, REQUESTS, Decoding(3, 14, 0.7, ENDS))
    assert len({len(each.tokens) for group in groups for each in group}) > 1
    for request, group in zip(REQUESTS, groups, strict=True):
        for each in group:
            ids = torch.tensor(np.concatenate([request.prompt, each.tokens]))[None].long()
            logps = (model(ids).logits[0, :-1] / 0.7).log_softmax(1).gather(1, ids[0, 1:, None])
            np.testing.assert_allclose(each.logps, logps[len(request.prompt) - 1 :, 0].detach(), atol=2e-4)
            assert not set(each.tokens[:-1]) & set(ENDS)
            assert each.ended == (each.tokens[-1] in ENDS) and (each.ended or len(each.tokens) == 14)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("chunked", [True, False])
def test_training_sees_the_log_probs_of_sampling(kind, chunked):
    model = loaded(kind)
    (group,) = sample(model, REQUESTS[:1], Decoding(3, 8, 0.6, ()))
    scorer = Scorer(model, CPU)
    scorer.use("shared", chunked=chunked)
    scorer.temperature = 0.6
    logps = scorer([Example(0, REQUESTS[0].prompt, tuple(each.tokens for each in group))]).logps
    np.testing.assert_allclose(logps.detach(), [each.logps for each in group], atol=1e-4)


def test_greedy_tokens_are_those_of_generate():
    model = loaded("llama")
    for request, (ours,) in zip(REQUESTS, sample(model, REQUESTS, Decoding(1, 20, 0, ENDS)), strict=True):
        ids = torch.tensor(request.prompt)[None].long()
        theirs = model.generate(ids, do_sample=False, max_new_tokens=20, eos_token_id=list(ENDS))
        assert ours.tokens.tolist() == theirs[0, ids.shape[1] :].tolist()


def test_samples_follow_the_whole_distribution_whatever_the_generation_config_says():
    model = loaded("llama")
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0, temperature=0.1)
    (group,) = sample(model, REQUESTS[:1], Decoding(8000, 1, 1.3, ()))
    logits = model(torch.tensor(REQUESTS[0].prompt)[None].long()).logits[0, -1].detach()
    expected = 8000 * (logits / 1.3).softmax(0).numpy()
    counts = np.bincount([each.tokens[0] for each in group], minlength=400)
    assert ((counts - expected) ** 2 / expected).sum() < 399 + 4 * (2 * 399) ** 0.5  # chi-squared


def test_a_prompt_is_computed_once_and_ended_samples_are_dropped():
    model, shapes = loaded("llama"), []

    def counting(**inputs):
        shapes.append(inputs["input_ids"].shape)
        return model(**inputs)

    groups = sample(model, REQUESTS, Decoding(8, 60, 1, ENDS), counting)
    assert shapes[0] == (3, 9)
    assert sum(rows for rows, _ in shapes[1:]) == sum(len(each.tokens) - 1 for g in groups for each in g)
    (alone,) = sample(model, REQUESTS[1:2], Decoding(8, 60, 1, ENDS))
    assert [each.tokens.tolist() for each in alone] == [each.tokens.tolist() for each in groups[1]]
