from hypothesis import given
from hypothesis import strategies as st

from largepref.sequences import get_common_prefix_length


@given(st.lists(st.text("ab", max_size=5), min_size=1, max_size=4))
def test_the_common_prefix_is_the_longest_that_all_share(texts):
    expected = max(n for n in range(len(texts[0]) + 1) if all(text.startswith(texts[0][:n]) for text in texts))
    assert get_common_prefix_length(*texts) == expected
    assert get_common_prefix_length(*(list(text.encode()) for text in texts)) == expected
