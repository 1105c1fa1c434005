from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway import Gateway
from tests.examples.copies import copy_examples

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    folder = copy_examples(tmp_path_factory.mktemp("weather"))
    with Gateway(folder / "policies/weather.yaml", store=folder / "test.db") as gateway:
        yield lambda tool, **args: gateway.session().call(tool, args)


@pytest.mark.parametrize("city", ["臺北市", "台北", " taipei "])
def test_a_city_goes_by_several_names(weather, city):
    report = weather("get_weather", city=city).value
    assert (report["city"], report["celsius"], report["source"]) == ("臺北市", 28, "sample data")


def test_an_unknown_city_gets_the_list(weather):
    result = weather("get_weather", city="Atlantis")
    assert result.status == "error" and "臺北市, " in result.content


@pytest.mark.parametrize(
    ("value", "from_unit", "to_unit", "expected"),
    [
        (28, "celsius", "fahrenheit", 82.4),
        (-40, "fahrenheit", "celsius", -40),
        (-273.15, "celsius", "kelvin", 0),
        (300, "kelvin", "fahrenheit", 80.33),
        (-1, "kelvin", "celsius", None),
    ],
)
def test_temperatures(weather, value, from_unit, to_unit, expected):
    result = weather("convert_temperature", value=value, from_unit=from_unit, to_unit=to_unit)
    if expected is None:
        assert "below absolute zero" in result.content
    else:
        assert result.value == {"value": expected, "unit": to_unit}


@pytest.mark.parametrize(
    ("expression", "answer"),
    {
        "0.1 + 0.2": "0.3",
        "1/3*3 - 1": "0",
        "2/3": "0.666666666666667",
        "1 + 2^3 * 2": "17",
        "-2**2": "-4",
        "2^-2": "0.25",
        "2^100": str(2**100),
        "10^100": "1e+100",
        "（２８－８）×９÷５": "36",
        "sqrt(2)^2": "2",
        "sqrt(144) + abs(-1)": "13",
        "sqrt(0)": "0",
        "mod(-7, 3) + -7 // 2": "-2",
        "1000 * (1 + 0.05/365)^3650": "1648.66481376547",
        "-" * 298 + "1": "1",
    }.items(),
)
def test_sums(weather, expression, answer):
    assert weather("calculate", expression=expression).value == answer


@pytest.mark.parametrize(
    ("why", "expressions"),
    {
        "Use only": [
            *("", "1 +", "1,000", "100 + 15% - 3", "2²", "0x10", "1j", "2 # 3", "'a' * 9"),
            *("print(1)", "abs.real", "1 if 1 else 2", "sqrt(1, 2)", "abs(*1)", "2(3)", "..."),
        ],
        "divides by zero": ["1/0", "0^-1", "mod(1, 0)", "0^-0.5"],
        "digits": ["9^9^9^9", "1e999999999", "0.5^(10^99)", "9e999 * 9e999", "99e999"],
        "exponent": ["(-1)^(10^500+1)", "(1+1e-900)^1e900"],
        "no real value": ["sqrt(-1)"],
    }.items(),
)
def test_what_the_calculator_refuses(weather, why, expressions):
    for expression in expressions:
        result = weather("calculate", expression=expression)
        assert result.status == "error" and why in result.content, expression


def _combined(parts):
    (left, a), sign, (right, b) = parts
    if sign == "/" and b == 0:
        return left, a
    return f"({left}{sign}{right})", a / b if sign == "/" else {"+": a + b, "-": a - b}.get(
        sign, a * b
    )


SUMS = st.recursive(
    st.decimals(-999, 999, places=2).map(lambda number: (f"({number})", Fraction(number))),
    lambda sums: st.tuples(sums, st.sampled_from("+-*/"), sums).map(_combined),
    max_leaves=8,
)


@settings(max_examples=60)
@given(SUMS)
def test_any_sum_is_right_to_fifteen_digits(weather, sum):
    text, exact = sum
    assert abs(Fraction(weather("calculate", expression=text).value) - exact) <= abs(exact) / 10**14
