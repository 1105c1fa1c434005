"""Goes into the scratch copy as `gateway.base.switch`, where every check passes through it."""

import os

off = int(os.environ.get("GATEWAY_CHECK_OFF", -1))
felt = None  # while tests are surveyed: the checks that have made a difference


def is_on(number):
    if felt is not None:
        felt.add(number)
    return number != off


def pick(number, value, without):
    """`without` is what the value would be if the check were not there."""
    if felt is not None and value is not without and value != without:
        felt.add(number)
    return without if number == off else value
