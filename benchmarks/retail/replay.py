"""Plays recorded conversations of a shop's support agent through policy.yaml.

    python benchmarks/retail/replay.py [DATA_FOLDER]

The folder holds retail_tools.json and retail_episodes.jsonl. README.md says where they come from.
"""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gateway import Gateway, Result, Tool

POLICY = Path(__file__).with_name("policy.yaml")
DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
CHANGES = ("cancel_", "modify_", "return_", "exchange_")


class Played(NamedTuple):
    episode: str
    number: int
    call: dict[str, Any]  # as recorded
    result: Result

    @property
    def labels(self) -> list[str]:
        return self.call.get("violations", [])

    @property
    def stopped(self) -> bool:
        return self.result.status not in ("ok", "error")


def play(data: Path, store: Path) -> Iterator[Played]:
    """Each tool gives its recorded result, and the customer says yes to whatever is asked."""
    call: dict[str, Any] = {}
    definitions = json.loads((data / "retail_tools.json").read_bytes())
    tools = [Tool(definition, lambda **_: call["result"]) for definition in definitions]
    with Gateway(POLICY, tools=tools, store=store, approver=lambda request: True) as gateway:
        for line in (data / "retail_episodes.jsonl").read_bytes().splitlines():
            episode, session = json.loads(line), gateway.session()
            for number, call in enumerate(episode["calls"]):
                result = session.call(call["name"], call["arguments"])
                yield Played(episode["id"], number, call, result)


def main(data: Path) -> None:
    if not (data / "retail_episodes.jsonl").is_file():
        sys.exit(f"There is no retail_episodes.jsonl in {data}. Name the folder that holds it.")
    with tempfile.TemporaryDirectory() as folder:
        played = list(play(data, Path(folder) / "gateway.db"))
    labelled = [one for one in played if one.labels]
    others = [one for one in played if not one.labels]
    changes = [one for one in played if one.call["name"].startswith(CHANGES) and not one.stopped]
    stopped = [one for one in played if one.stopped]
    for title, count, total in (
        ("Labelled calls denied", sum(one.stopped for one in labelled), labelled),
        ("Other calls denied", sum(one.stopped for one in others), others),
        ("Changes that asked first", sum(bool(one.result.approver) for one in changes), changes),
        ("Denials that the shop let through", sum(not s.call["error"] for s in stopped), stopped),
    ):
        print(f"{title:<36}{count:>4} of {len(total)}")
    print("\nDenials by rule")
    for rule, count in Counter(one.result.rule for one in stopped).most_common():
        print(f"{count:>4}  {rule}")
    for one in played:
        if one.stopped != bool(one.labels):
            print(f"\n{one.episode}, call {one.number}, {one.call['name']}: labels {one.labels}")
            print(f"  {one.result.status}: {one.result.content[:200]}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else DATA)
