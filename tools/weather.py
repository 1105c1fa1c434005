"""A weather helper's tools, on sample data. Their policy is policies/weather.yaml."""

import ast
import decimal
import json
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from gateway import ToolError

CITIES = Path(__file__).parent / "data" / "weather.json"

Unit = Literal["celsius", "fahrenheit", "kelvin"]

# Each scale's reading at absolute zero, and how many of its degrees make a kelvin.
SCALES = {
    "celsius": (Fraction("-273.15"), Fraction(1)),
    "fahrenheit": (Fraction("-459.67"), Fraction(9, 5)),
    "kelvin": (Fraction(0), Fraction(1)),
}


def get_weather(city: Annotated[str, Field(max_length=100)]) -> dict[str, Any]:
    """Get a city's weather. It is sample data, not a live report.

    Args:
        city: The city's name alone, in English or Chinese, such as Tokyo or 臺北市.
    """
    reports = json.loads(CITIES.read_bytes())
    known = {report["names"][0]: report for report in reports}
    for name, report in known.items():
        if city.strip().casefold() in map(str.casefold, report.pop("names")):
            return {"city": name, **report, "source": "sample data"}
    raise ToolError(f"There is no sample for {city}. Choose from: {', '.join(known)}.")


def convert_temperature(value: float, from_unit: Unit, to_unit: Unit) -> dict[str, Any]:
    """Convert a temperature from one unit to another."""
    (zero, degrees), (new_zero, new_degrees) = SCALES[from_unit], SCALES[to_unit]
    kelvins = (Fraction(str(value)) - zero) / degrees
    if kelvins < 0:
        raise ToolError(f"{value} {from_unit} is below absolute zero.")
    return {"value": float(round(kelvins * new_degrees + new_zero, 6)), "unit": to_unit}


def calculate(expression: Annotated[str, Field(max_length=300)]) -> str:
    """Work out a sum. Whole numbers are exact up to 40 digits; others are rounded to 15.

    Args:
        expression: Such as (28 - 18) * 9 / 5. Use + - * / // ^ ( ) sqrt(x) abs(x) mod(x, y).
    """
    text = expression.translate(PLAIN_SIGNS).strip()
    try:
        if not re.fullmatch(r"[0-9a-zE.,+\-*/() ]+", text):
            raise SyntaxError
        value = _evaluate(ast.parse(text, mode="eval").body, text)
    except SyntaxError:
        raise ToolError(
            "Use only plain numbers, + - * / // ^ ( ) sqrt(x) abs(x) and mod(x, y). "
            "Write 1000 for 1,000 and 0.15 for 15%."
        ) from None
    except ZeroDivisionError:
        raise ToolError("That divides by zero.") from None
    except (OverflowError, decimal.Overflow, decimal.Underflow):
        raise ToolError(f"A number in that needs more than {MAX_DIGITS} digits.") from None
    except decimal.InvalidOperation:
        raise ToolError("That has no real value.") from None
    if value.denominator == 1 and abs(value) < 10**40:
        return str(value)
    rounded = _as_decimal(value, 15).normalize()
    return format(rounded, "f" if -7 < rounded.adjusted() < 15 else "e")


# The calculator never runs what it parses. It keeps exact fractions, and its cost is bounded
# because the text and every number along the way are.
MAX_DIGITS = 1000
PLAIN_SIGNS = {
    **{code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)},  # full-width forms
    **str.maketrans({"^": "**", "＾": "**", "×": "*", "÷": "/", "−": "-", "\u3000": " "}),
}


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if base == 0 or (
        exponent.denominator == 1
        and abs(exponent) * len(str(max(abs(base.numerator), base.denominator))) < MAX_DIGITS
    ):
        return Fraction(base**exponent)
    if abs(exponent) > 10**300:  # rounding to 400 digits, below, would show in the answer
        raise ToolError("That exponent has too many digits.")
    traps = [decimal.Overflow, decimal.Underflow, decimal.InvalidOperation]
    context = decimal.Context(prec=60, Emax=MAX_DIGITS, Emin=-MAX_DIGITS, traps=traps)
    return Fraction(context.power(_as_decimal(base, 400), _as_decimal(exponent, 400)))


OPERATIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ("abs", 1): abs,
    ("mod", 2): operator.mod,
    ("sqrt", 1): lambda value: _power(value, Fraction(1, 2)),
}


def _evaluate(node: ast.expr, text: str) -> Fraction:
    key: object
    match node:
        case ast.Constant():
            return _number(text[node.col_offset : node.end_col_offset])
        case ast.BinOp(left, sign, right):
            key, operands = type(sign), [left, right]
        case ast.UnaryOp(sign, operand):
            key, operands = type(sign), [operand]
        case ast.Call(ast.Name(name), operands, []):
            key = (name, len(operands))
        case _:
            raise SyntaxError
    if key not in OPERATIONS:
        raise SyntaxError
    return _bounded(OPERATIONS[key](*[_evaluate(operand, text) for operand in operands]))


def _number(text: str) -> Fraction:
    if not (parts := re.fullmatch(r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?(\d+))?", text)):
        raise SyntaxError
    if int(parts[1] or 0) >= MAX_DIGITS:
        raise OverflowError
    return _bounded(Fraction(text))


def _bounded(value: Fraction | int) -> Fraction:
    if max(abs(value.numerator), value.denominator) >= 10**MAX_DIGITS:
        raise OverflowError
    return Fraction(value)


def _as_decimal(value: Fraction, digits: int) -> Decimal:
    return decimal.Context(prec=digits).divide(value.numerator, value.denominator)
