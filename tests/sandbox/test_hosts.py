import contextlib
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.sandbox.hosts import HostRules, check_host_grant
from gateway.sandbox.supervisor import dns

PUBLIC = "93.184.215.14"


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        ("https://api.example.com/v1", "Write `api.example.com`"),
        ("api.example.com/v1", "write `api.example.com`"),
        ("api.*.com", "only at the start"),
        ("db:0", "1 to 65535"),
        ("db:80,443", "1 to 65535"),
        ("127.1", "not a host name"),
        ("", "not a host name"),
        ("bücher.example", "xn--"),
    ],
)
def test_a_malformed_entry_gets_its_fix(entry, fix):
    with pytest.raises(ValueError, match=fix):
        check_host_grant(entry)


@pytest.mark.parametrize(
    ("entries", "name", "address", "port", "allowed"),
    [
        (["API.example.com."], "api.example.com", PUBLIC, 443, True),
        (["api.example.com"], "api.example.com", PUBLIC, 22, False),
        (["api.example.com"], "other.example.com", PUBLIC, 443, False),
        (["*.example.org"], "a.b.example.org", PUBLIC, 80, True),
        (["*.example.org"], "example.org", PUBLIC, 80, False),
        (["*.example.org"], "badexample.org", PUBLIC, 80, False),
        (["db.internal:5432"], "db.internal", "10.0.0.5", 5432, False),
        (["db.internal:5432", "10.0.0.5"], "db.internal", "10.0.0.5", 5432, True),
        (["db.internal:5432", "10.0.0.5:80"], "db.internal", "10.0.0.5", 5432, False),
        (["10.0.0.0/16:5432"], "db.internal", "::ffff:10.0.3.4", 5432, True),
        (["[::1]:8080"], "localhost", "::1", 8080, True),
    ],
)
def test_what_an_entry_opens(entries, name, address, port, allowed):
    assert HostRules(entries).may_connect(ip_address(address), port, [name]) == allowed


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.169.254"),
        *("100.64.0.1", "224.0.0.1", "::1", "::", "fe80::1", "fd00::1", "::ffff:127.0.0.1"),
        *("64:ff9b::a00:1", "2002:7f00:1::"),
    ],
)
def test_no_name_opens_an_address_that_is_not_public(address):
    assert not HostRules(["*", "a.example"]).may_connect(ip_address(address), 443, ["a.example"])


@given(st.text(), st.binary(max_size=40))
def test_any_input_is_read_or_refused(text, tail):
    with contextlib.suppress(ValueError):
        check_host_grant(text)
        assert not HostRules([text]).may_connect(ip_address(PUBLIC), 443)
    with contextlib.suppress(ValueError):
        question = dns.parse_question(b"\x12\x34\1\0\0\1" + bytes(6) + tail)
        assert dns.answer(question).startswith(b"\x12\x34")
