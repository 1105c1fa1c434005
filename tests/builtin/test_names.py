"""Rule functions for paths, URLs and email addresses."""

import email.utils
import os
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.policy.library.paths import locate


def test_inside_compares_resolved_components(rules, work):
    (work / "out").symlink_to(work.parent)
    (work / "dangling").symlink_to("../new.txt")
    for path in (".", "new/file", "src/../notes.txt", str(work / "a"), "out/workspace/a"):
        assert rules.inside(path, "workspace")
    for path in ("..", "../workspace-2/a", "out/outside.txt", "dangling", "no/../out", "out/../a"):
        assert not rules.inside(path, "./workspace/")
    assert not rules.inside(["a", "../b"], "workspace")
    assert rules.inside(["a", "../b/c"], ["workspace", "b"])
    assert rules.inside("..", "/")


@pytest.mark.parametrize("path", ["~/a", "file:///a", "loop/../a", "a" * 5000, "/proc/self/cwd", 3])
def test_a_path_without_one_meaning_is_an_error(rules, work, path):
    (work / "loop").symlink_to("loop")
    with pytest.raises(ValueError):
        rules.inside(path, "workspace")


def test_paths_resolve_as_the_system_resolves_them(work):
    (work / "down").symlink_to("src")
    (work / "src/up").symlink_to("..")
    (work / "far").symlink_to(work / "down/up/src")

    @given(st.lists(st.sampled_from(["src", "down", "up", "far", "..", ".", "new"]), min_size=1))
    def check(steps):
        path = "/".join(steps[:10])
        assert locate(path, str(work)).path == os.path.realpath(path)

    check()


@pytest.mark.parametrize(
    "path",
    [
        *(".env", ".ENV", "a/.env.local", "prod.env", ".env~", ".env/", "tls/server.key", "id_rsa"),
        *(".ssh", ".ssh/config", ".aws/credentials", "secrets.yaml", "secrets/db.txt", ".npmrc"),
    ],
)
def test_secret_files(rules, path):
    assert rules.secret_file(path)
    assert rules.secret_file(["notes.txt", path])


@pytest.mark.parametrize(
    "path", [".env.example", "id_rsa.pub", "secrets.py", "secrets/api.py", "keyboard.txt", "env/a"]
)
def test_ordinary_files(rules, path):
    assert not rules.secret_file(path)


def test_a_secret_name_anywhere_along_a_chain_of_links(rules, work):
    (work / "a").symlink_to("b.key")
    (work / "b.key").symlink_to("notes.txt")
    assert rules.secret_file("a")


def test_name_patterns(rules, work):
    (work / "link.md").symlink_to("src/app.py")
    assert rules.named("link.md", "*.py") and not rules.named("link.md", "*.md")
    assert rules.named("src/a/b/c.py", "src/**/*.py") and not rules.named("src/a/c.py", "src/*.py")
    assert all(rules.named(path, ".git/**") for path in (".git", "a/.GIT/hooks/x"))
    assert not rules.named(".github/x", [".git/**", "*.py"])
    assert not rules.named("a.py/run.sh", "*.py")
    assert rules.resolved("link.md") == str(work / "src/app.py")


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("HTTPS://Example.COM./a", "example.com"),
        ("https://example.com@other.test/", "other.test"),
        ("https://example.com:x@other.test:8/", "other.test"),
        ("https://other.test#@example.com", "other.test"),
        ("https://other.test?example.com", "other.test"),
        ("https://bücher.example/", "xn--bcher-kva.example"),
        ("https://ex\u0430mple.com/", "xn--exmple-4nf.com"),
        ("https://ｅxample。com/", "example.com"),
        ("http://[::ffff:192.0.2.1]/", "192.0.2.1"),
    ],
)
def test_hosts(rules, url, host):
    assert rules.host(url) == host


@pytest.mark.parametrize(
    "url",
    [
        *("example.com/a", "//example.com", "https:example.com", "https:///example.com"),
        *("https://other.test\\@example.com", "https://example.com\\.other.test", "https://a@b@c"),
        *("https://exa\tmple.com", " https://example.com", "https://ex%61mple.com", "https://a..b"),
        *("http://3221225985/", "http://0xc0.0.2.1/", "http://192.0.02.1", "https://faß.example"),
        *("https://example.com:99999", "https://other.test／.example.com", "https://a:b"),
    ],
)
def test_ambiguous_urls_are_errors(rules, url):
    with pytest.raises(ValueError):
        rules.host_in(url, "example.com")


def test_host_patterns(rules):
    hosts = ["Example.com", "*.example.org", "db.test:8443"]
    for host in ("example.com", "a.b.example.org", "db.test:8443"):
        assert rules.host_in(f"https://{host}/", hosts)
    for host in ("a.example.com", "example.org", "badexample.org", "example.com.test", "db.test"):
        assert not rules.host_in(f"https://{host}/", hosts)
    assert rules.scheme("HTTP://example.com") == "http"
    with pytest.raises(ValueError, match="host"):
        rules.host_in("https://example.com", "https://example.com")


def test_an_accepted_url_has_the_host_that_the_standard_library_sees(rules):
    @given(st.lists(st.sampled_from(["a.test", "b.test", *"@:/\\#?.% 8"]), max_size=6))
    def check(pieces):
        url = "https://a" + "".join(pieces)
        try:
            host = rules.host(url)
        except ValueError:
            return
        assert host == urlsplit(url).hostname.removesuffix(".")

    check()


@pytest.mark.parametrize(
    ("text", "domains"),
    [
        ("a+b@Example.COM", ["example.com"]),
        ('"a@example.com" <b@other.test>', ["other.test"]),
        ('"Lee, A." <a@example.com>, Zoë B. <b@other.test>', ["example.com", "other.test"]),
        ("a@example.com; b@other.test;", ["example.com", "other.test"]),
        (["a@example.com", "b@bücher.example"], ["example.com", "xn--bcher-kva.example"]),
        ([], []),
    ],
)
def test_email_domains(rules, text, domains):
    assert rules.email_domains(text) == domains
    assert rules.emails_in(text, "example.com") == (set(domains) <= {"example.com"})


@pytest.mark.parametrize(
    "text",
    [
        *(
            "a",
            "a@other.test@example.com",
            "a@other.test <b@example.com>",
            "a@example.com b@c.test",
        ),
        *("a%other.test@example.com", '"a@other.test"@example.com', "a@example.com\nBcc: b@c.test"),
        *("a@other.test(@example.com)", "=?utf-8?q?a=40b.test=2c?=@example.com", "a" * 100_000),
    ],
    ids=lambda text: text[:40],
)
def test_ambiguous_addresses_are_errors(rules, text):
    with pytest.raises(ValueError, match="plain email address"):
        rules.emails_in(text, "example.com")


def test_no_domain_that_the_standard_library_sees_is_missed(rules):
    @given(st.lists(st.sampled_from(["a@a.test", "<b@b.test>", "N ", *',;"@ ']), max_size=6))
    def check(pieces):
        text = "".join(pieces)
        try:
            domains = rules.email_domains(text)
        except ValueError:
            return
        seen = {address.rpartition("@")[2] for _, address in email.utils.getaddresses([text])}
        assert seen - {""} <= set(domains)

    check()
