"""The Triton kernels of `fused_attention`. States are contiguous [tokens, heads, dim]; logarithms are in base 2."""

# mypy: ignore-errors
# Triton reads a kernel's annotations as its own types, so only compile-time constants have them.

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(values):
    return 2 * tl.sigmoid(2 * values) - 1


@triton.jit
def _locate(states, start, head, row_count, ROWS: tl.constexpr, HEADS, DIM, DIM_BLOCK: tl.constexpr):
    """The pointers and mask of a tile of ROWS tokens of one head."""
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, DIM_BLOCK)[None, :]
    first = states + (start.to(tl.int64) * HEADS + head) * DIM
    return first + rows * (HEADS * DIM) + columns, (start + rows < row_count) & (columns < DIM)


@triton.jit
def _load(states, start, head, row_count, ROWS: tl.constexpr, HEADS, DIM, DIM_BLOCK: tl.constexpr):
    pointers, mask = _locate(states, start, head, row_count, ROWS, HEADS, DIM, DIM_BLOCK)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(tile, states, start, head, row_count, HEADS, DIM):
    pointers, mask = _locate(states, start, head, row_count, tile.shape[0], HEADS, DIM, tile.shape[1])
    tl.store(pointers, tile.to(states.dtype.element_ty), mask)


@triton.jit
def _compute_scores(
    products, queries, keys, positions, subtree_ends, token_count, scale, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr
):
    """The masked scores, and their derivative in the scaled products. `queries` and `keys` are indices."""
    is_visible = (keys <= queries) & (queries < tl.load(subtree_ends + keys, keys < token_count, 0))
    if WINDOW > 0:
        query_positions = tl.load(positions + queries, queries < token_count, 0)
        is_visible &= query_positions - tl.load(positions + keys, keys < token_count, 0) < WINDOW
    if SOFTCAP > 0:
        tanh_values = tanh(products * (scale / SOFTCAP))
        scores = tanh_values * (SOFTCAP * _LOG2_E)
        derivative = 1 - tanh_values * tanh_values
    else:
        scores = products * (scale * _LOG2_E)
        derivative = 1.0
    return tl.where(is_visible, scores, -float("inf")), derivative


# fmt: off
@triton.jit(do_not_specialize=["token_count"])
def forward_kernel(
    query, key, value, positions, subtree_ends, offsets, key_blocks, output, logsumexp, token_count, scale,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
):
    head = tl.program_id(0)
    key_head = head // (HEADS // KEY_HEADS)
    block = tl.program_id(1)
    start = block * QUERY_BLOCK
    queries = start + tl.arange(0, QUERY_BLOCK)
    query_tile = _load(query, start, head, token_count, QUERY_BLOCK, HEADS, DIM, DIM_BLOCK)
    maximum = tl.full([QUERY_BLOCK], -1e30, tl.float32)  # finite, as a query may see no key of its first tile
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    result = tl.zeros([QUERY_BLOCK, DIM_BLOCK], tl.float32)
    for tile in range(tl.load(offsets + block), tl.load(offsets + block + 1)):
        key_start = tl.load(key_blocks + tile) * KEY_BLOCK
        keys = key_start + tl.arange(0, KEY_BLOCK)
        key_tile = _load(key, key_start, key_head, token_count, KEY_BLOCK, KEY_HEADS, DIM, DIM_BLOCK)
        value_tile = _load(value, key_start, key_head, token_count, KEY_BLOCK, KEY_HEADS, DIM, DIM_BLOCK)
        scores, _ = _compute_scores(
            tl.dot(query_tile, key_tile.T), queries[:, None], keys[None, :],
            positions, subtree_ends, token_count, scale, WINDOW, SOFTCAP,
        )
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maximum[:, None])
        rescale = tl.exp2(maximum - new_maximum)
        total = total * rescale + tl.sum(weights, 1)
        result = tl.dot(weights.to(value_tile.dtype), value_tile, result * rescale[:, None])
        maximum = new_maximum
    total = tl.where(queries < token_count, total, 1.0)
    _store(result / total[:, None], output, start, head, token_count, HEADS, DIM)
    tl.store(logsumexp + head * token_count + queries, maximum + tl.log2(total), queries < token_count)


@triton.jit(do_not_specialize=["token_count"])
def query_gradient_kernel(
    query, key, value, output_grad, logsumexp, mean_grads, positions, subtree_ends, offsets, key_blocks,
    output, query_grad, token_count, scale,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
):
    """Also writes `mean_grads`, each query's mean weight gradient under its weights, for `key_gradient_kernel`."""
    head = tl.program_id(0)
    key_head = head // (HEADS // KEY_HEADS)
    block = tl.program_id(1)
    start = block * QUERY_BLOCK
    queries = start + tl.arange(0, QUERY_BLOCK)
    query_tile = _load(query, start, head, token_count, QUERY_BLOCK, HEADS, DIM, DIM_BLOCK)
    grad_tile = _load(output_grad, start, head, token_count, QUERY_BLOCK, HEADS, DIM, DIM_BLOCK)
    output_tile = _load(output, start, head, token_count, QUERY_BLOCK, HEADS, DIM, DIM_BLOCK)
    mean_grad = tl.sum(grad_tile.to(tl.float32) * output_tile.to(tl.float32), 1)
    tl.store(mean_grads + head * token_count + queries, mean_grad, queries < token_count)
    row_logsumexp = tl.load(logsumexp + head * token_count + queries, queries < token_count, 0.0)
    result = tl.zeros([QUERY_BLOCK, DIM_BLOCK], tl.float32)
    for tile in range(tl.load(offsets + block), tl.load(offsets + block + 1)):
        key_start = tl.load(key_blocks + tile) * KEY_BLOCK
        keys = key_start + tl.arange(0, KEY_BLOCK)
        key_tile = _load(key, key_start, key_head, token_count, KEY_BLOCK, KEY_HEADS, DIM, DIM_BLOCK)
        value_tile = _load(value, key_start, key_head, token_count, KEY_BLOCK, KEY_HEADS, DIM, DIM_BLOCK)
        scores, derivative = _compute_scores(
            tl.dot(query_tile, key_tile.T), queries[:, None], keys[None, :],
            positions, subtree_ends, token_count, scale, WINDOW, SOFTCAP,
        )
        weights = tl.exp2(scores - row_logsumexp[:, None])
        score_grads = weights * (tl.dot(grad_tile, value_tile.T) - mean_grad[:, None]) * derivative
        result = tl.dot(score_grads.to(key_tile.dtype), key_tile, result)
    _store(result * scale, query_grad, start, head, token_count, HEADS, DIM)


@triton.jit(do_not_specialize=["token_count", "result_row_count"])
def key_gradient_kernel(
    query, key, value, output_grad, logsumexp, mean_grads, positions, subtree_ends, query_blocks, tasks,
    partial_key_grad, partial_value_grad, key_grad, value_grad, result_row_count, token_count, scale,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
):
    """Runs the `tasks` of `tiles.KeyTiles`. Task n writes block n of `key_grad` and `value_grad`."""
    GROUP_SIZE: tl.constexpr = HEADS // KEY_HEADS
    key_head = tl.program_id(0)
    task = tasks + 5 * tl.program_id(1)
    key_start = tl.load(task) * KEY_BLOCK
    keys = key_start + tl.arange(0, KEY_BLOCK)
    key_tile = _load(key, key_start, key_head, token_count, KEY_BLOCK, KEY_HEADS, DIM, DIM_BLOCK)
    value_tile = _load(value, key_start, key_head, token_count, KEY_BLOCK, KEY_HEADS, DIM, DIM_BLOCK)
    key_result = tl.zeros([KEY_BLOCK, DIM_BLOCK], tl.float32)
    value_result = tl.zeros([KEY_BLOCK, DIM_BLOCK], tl.float32)
    for index in range(tl.load(task + 1) * GROUP_SIZE, tl.load(task + 2) * GROUP_SIZE):
        head = key_head * GROUP_SIZE + index % GROUP_SIZE
        start = tl.load(query_blocks + index // GROUP_SIZE) * QUERY_BLOCK
        queries = start + tl.arange(0, QUERY_BLOCK)
        query_tile = _load(query, start, head, token_count, QUERY_BLOCK, HEADS, DIM, DIM_BLOCK)
        grad_tile = _load(output_grad, start, head, token_count, QUERY_BLOCK, HEADS, DIM, DIM_BLOCK)
        row_logsumexp = tl.load(logsumexp + head * token_count + queries, queries < token_count, 0.0)
        mean_grad = tl.load(mean_grads + head * token_count + queries, queries < token_count, 0.0)
        scores, derivative = _compute_scores(
            tl.dot(key_tile, query_tile.T), queries[None, :], keys[:, None],
            positions, subtree_ends, token_count, scale, WINDOW, SOFTCAP,
        )
        weights = tl.exp2(scores - row_logsumexp[None, :])
        value_result = tl.dot(weights.to(grad_tile.dtype), grad_tile, value_result)
        score_grads = weights * (tl.dot(value_tile, grad_tile.T) - mean_grad[None, :]) * derivative
        key_result = tl.dot(score_grads.to(query_tile.dtype), query_tile, key_result)

    _finish_sum(key_result * scale, task, partial_key_grad, key_grad, result_row_count, KEY_HEADS, DIM)
    _finish_sum(value_result, task, partial_value_grad, value_grad, result_row_count, KEY_HEADS, DIM)
# fmt: on


@triton.jit
def _finish_sum(result, task, partial_grad, grad, row_count, KEY_HEADS, DIM):
    """Add the partial sums that `task` names to `result`, and store it."""
    ROWS: tl.constexpr = result.shape[0]
    key_head = tl.program_id(0)
    partial_stop = tl.load(task + 4) * ROWS
    for start in range(tl.load(task + 3) * ROWS, partial_stop, ROWS):
        result += _load(
            partial_grad, tl.cast(start, tl.int32), key_head, partial_stop, ROWS, KEY_HEADS, DIM, result.shape[1]
        )
    _store(result, grad, tl.program_id(1) * ROWS, key_head, row_count, KEY_HEADS, DIM)
