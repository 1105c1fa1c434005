"""Turning a fuzzer's bytes into texts and values, so that like bytes give like values."""

import copy

CHARACTERS = [
    *"ab1 0.-_\"'\\/:,#$\n\t",
    *("é", "名", "😀", "\u00a0", "\u2028", "\u202e", "\x1b", "\x7f", "true", "null", "[masked]"),
]
NUMBERS = [0, 1, -1, 7, 100, 2**53 + 1, 2**63, -(2**63) - 1, 10**30, 0.5, 2.0, -0.0, 1e308, 5e-324]
KEYS = ["a", "b", "c", "", "é", "a.b"]


class Draw:
    """Once the bytes run out, every choice is the first one."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, limit):
        number = next(self._bytes, 0)
        if limit > 256:
            number += 256 * next(self._bytes, 0)
        return number % limit

    def one_in(self, odds):
        return self.below(odds) == odds - 1

    def pick(self, choices):
        return choices[self.below(len(choices))]

    def some(self, make, most):
        return [make() for _ in range(self.below(most + 1))]

    def raw(self, most):
        return bytes(self.some(lambda: self.below(256), most))

    def text(self, pieces=CHARACTERS, most=6):
        def piece():
            return chr(1 + self.below(127)) if self.one_in(12) else self.pick(pieces)

        return "".join(self.some(piece, most))

    def value(self, depth=3, pieces=CHARACTERS, keys=KEYS):
        """A JSON value that the gateway accepts."""

        def inner():
            return self.value(depth - 1, pieces, keys)

        match self.below(7 if depth else 5):
            case 0:
                return self.pick([None, True, False])
            case 1:
                return self.pick(NUMBERS)
            case 2:
                return self.pick(pieces)
            case 3 | 4:
                return self.text(pieces)
            case 5:
                return self.some(inner, 3)
        return dict(self.some(lambda: (self.pick(keys), inner()), 3))

    def retyped(self, data, pieces, most=3):
        """These bytes, with a few slips."""
        for _ in range(self.below(most + 1)):
            at = self.below(len(data) + 1)
            typed = self.raw(3) if self.one_in(8) else self.text(pieces, 2).encode()
            data = data[:at] + typed + data[at + self.pick([0, 0, 1, 2, 8, 40]) :]
        return data

    def altered(self, value, pieces=CHARACTERS, keys=KEYS, most=2):
        """A copy of a list or mapping, with a few members removed, replaced, moved or added."""
        value = copy.deepcopy(value)
        for _ in range(self.below(most + 1)):
            if not (places := list(_places(value))):
                break
            owner, step = self.pick(places)
            match self.below(5):
                case 0:
                    del owner[step]
                case 1:
                    other, its_step = self.pick(places)
                    owner[step] = copy.deepcopy(other[its_step])
                case 2 if isinstance(owner, dict):
                    owner[self.pick(keys)] = self.value(2, pieces, keys)
                case _:
                    owner[step] = self.value(2, pieces, keys)
        return value

    def chunks(self, data):
        pieces, at = [], 0
        while at < len(data):
            size = self.pick([len(data), 1, 2, 3, 8, 9, 10, 50])
            pieces.append(data[at : at + size])
            at += size
        return pieces


def _places(value):
    if isinstance(value, dict | list):
        for step in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, step
            yield from _places(value[step])
