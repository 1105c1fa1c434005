"""Long text is searched another way than short text, and must come out the same."""

import pytest

from gateway.base.masking import MASK, Masker
from tests.audit.test_secrets import CORE, FORMATS


@pytest.mark.parametrize("secret", FORMATS)
@pytest.mark.parametrize("filler", ["plain words ", "déjà vu 語 \N{GRINNING FACE} "])
def test_a_credential_is_masked_alike_in_text_of_any_length(secret, filler):
    short = Masker().text(secret)
    assert MASK in short and CORE not in short
    for repeats in (10, 10_000):
        around = filler * repeats
        assert Masker().text(f"{around}{secret} {around}") == f"{around}{short} {around}"
