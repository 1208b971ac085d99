"""Operations on text and on lists of token ids."""


def get_common_prefix_length[T: (str, list[int])](*sequences: T) -> int:
    first, last = min(sequences), max(sequences)  # in sorted order, these two differ earliest
    mismatches = (index for index, (left, right) in enumerate(zip(first, last, strict=False)) if left != right)
    return next(mismatches, len(first))
