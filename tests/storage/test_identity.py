from hypothesis import given
from hypothesis import strategies as st

from jaxdag.storage.identity import find_differences


def test_different_contenders_are_listed_by_name():
    saved, requested = (
        {
            "contenders": [{"name": name, "schedule": [0.1] * 100} for name in names],
            "code": {f"the method of {name!r}": "a hash" for name in names},
        }
        for names in (["DAGMA", "fast"], ["DAGMA", "fast", "GOLEM"])
    )
    assert next(find_differences(saved, requested)) == (
        "contenders is [DAGMA, fast] in the file and [DAGMA, fast, GOLEM] now"
    )


@given(st.text("ab", max_size=300), st.text("ab", max_size=300))
def test_different_texts_are_formatted_differently(prefix, suffix):
    (message,) = find_differences(*(prefix + digit + suffix for digit in "12"))
    saved, requested = message.removeprefix(" is ").removesuffix(" now").split(" in the file and ")
    assert "1" in saved and "2" in requested and len(message) < 250


def test_values_with_one_summary_are_formatted_in_full():
    (message,) = find_differences({"method": 5}, {"method": {"name": 5}})
    assert message == 'method is 5 in the file and {"name": 5} now'
    assert not any(find_differences(float("nan"), float("nan")))


def test_a_large_value_is_truncated():
    (message,) = find_differences({"starts": [[0.1] * 1000]}, {"starts": {"low": [0.2] * 1000}})
    assert len(message) < 250


def test_bare_schedules_can_be_compared():
    assert any(find_differences([0.1, 0.01], 0.1)) and not any(find_differences(0.1, 0.1))
