"""The domains that a list of email addresses would deliver to."""

from __future__ import annotations

import re

from gateway.policy.library.inputs import Texts, quoted, texts
from gateway.policy.library.urls import canonical_host, host_matches

# Narrower than the standard on purpose. Mail libraries disagree about comments, groups, routes,
# quoted local parts and encoded words, and servers forward `a%b.org@c.org` and `b.org!a@c.org`.
_ADDRESS = r"[\w.#$&'*+/=?^`{|}~-]++@([\w.-]++)"
_DISPLAY_NAME = r'(?:"[^"\\]*+"|[^"\\<>@,;:()\[\]])*+'
_MAILBOX = re.compile(rf" *+(?:{_ADDRESS}|{_DISPLAY_NAME}<{_ADDRESS}>) *+(?:[,;] *+|\Z)")


def email_domains(addresses: Texts) -> list[str]:
    domains: dict[str, None] = {}
    for text in texts(addresses):
        at = 0
        clean = text.isprintable() and "=?" not in text
        while at < len(text):
            mailbox = _MAILBOX.match(text, at) if clean else None
            if not mailbox:
                raise ValueError(
                    f"{quoted(text[at:])} is not a plain email address. Write ann@example.com or "
                    '"Ann Lee" <ann@example.com>, with commas between addresses.'
                )
            domains[canonical_host(mailbox[1] or mailbox[2])] = None
            at = mailbox.end()
    return list(domains)


def emails_in(addresses: Texts, domains: Texts) -> bool:
    patterns = texts(domains)
    return all(
        any(host_matches(domain, pattern) for pattern in patterns)
        for domain in email_domains(addresses)
    )
