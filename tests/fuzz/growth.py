"""Inputs below the limits whose cost must follow their size.

`python -m tests.fuzz.growth` prints what ten times the input costs. At the sizes given here, a cost
that grew with the square would pass the caps, which is what the test suite checks.
"""

from gateway.base.masking import Masker
from gateway.mcp import protocol
from gateway.sandbox import wire
from tests.fuzz.capped import Capped
from tests.fuzz.entry_points import list_of, load, load_rule, send
from tests.support import echo

CASES = {}


def sized(size, outcome):
    def register(case):
        CASES[case] = (size, outcome)
        return case

    return register


@sized(20_000, "ok: ")
def repairs(size):
    return send(list_of({"type": "integer"}), ["1"] * size)


@sized(20_000, "`x[0]` must be one of")
def faults_with_many_choices(size):
    return send(list_of({"enum": [f"choice {n}" for n in range(2000)]}), ["a"] * size)


@sized(20_000, "must be of type integer")
def faults_under_a_long_key(size):
    return send(
        {"additionalProperties": list_of({"type": "integer"})}, {"k" * 10 * size: ["a"] * size}
    )


@sized(30_000, "ok: ")
def unique_large_integers(size):
    return send({"uniqueItems": True}, [2**80 + number for number in range(size)])


@sized(1_000_000, "does not match")
def nested_repeats_in_a_pattern(size):
    return send({"pattern": "^(a+)+$"}, "a" * size + "b")


@sized(1_000_000, "ok: ")
def look_ahead_in_a_pattern(size):
    return send({"pattern": "^(?!.*secret)"}, "a" * size)


@sized(80_000, "Unknown key `x`")
def merged_mappings(size):
    return load("x: {<<: [" + ",".join(f"{{k{number}: a}}" for number in range(size)) + "]}")


@sized(1_000_000, "Unknown key `x`")
def digits_that_are_no_number(size):
    return load(f"x: {'1' * size}x")


@sized(1_000_000, "10,000 characters")
def digits_that_are_no_amount(size):
    return load(f"budgets: {{a: {{per: day, limit: '{'1' * size}x+'}}}}")


@sized(2_000_000, "is not a duration")
def digits_of_a_duration(size):
    return load(f"approval: {{timeout: {'1' * size}s}}")


@sized(9000, "Close the quote")
def backslashes_in_an_open_quote(size):
    return load_rule("'''" + "\\" * size)


@sized(2000, "loads")
def tools_that_are_listed_but_absent(size):
    listed = "".join(f"  listed_{number}: {{effect: read}}\n" for number in range(size))
    return load(f"tools:\n{listed}", [echo({}, f"zzzzzzz{number}") for number in range(size)])


@sized(200_000, "True")
def starts_of_secrets(size):
    starts = ['password="', "password: a=b; ", '"token": [', "://a:", "eyJa", "SG.a", "--secret "]
    masker = Masker(["a known secret"])
    return all(masker.for_arguments(start * (size // len(start))) for start in starts)


@sized(16_000_000, "[1, 1]")
def streams_in_small_pieces(size):
    def count(reader, data):
        return sum(len([*reader.feed(data[at : at + 200])]) for at in range(0, len(data), 200))

    body = b"a" * size
    frames = count(wire.Frames(size), wire.frame(wire.RETURNED, body))
    return [frames, count(protocol.Lines(), body + b"\n")]


def main():
    from tests.fuzz import growth  # by its own name, which the capped process imports

    with Capped() as capped:
        for case, (size, _) in growth.CASES.items():
            fixed, small, large = (capped.run(case, n).seconds for n in (1, size // 10, size))
            print(f"{case.__name__:34}{fixed:6.2f} s at 1{small:6.2f} s at a tenth{large:6.2f} s")


if __name__ == "__main__":
    main()
