"""Every target, with the number of seeded inputs that the test suite gives it."""

import random

from tests.fuzz.targets import arguments, commands, logs, masking, policies, streams

TARGETS = {
    f"{target.__module__.rpartition('.')[2]}.{target.__name__}": (target, count)
    for target, count in {
        arguments.json_text: 2000,
        arguments.repair: 1000,
        policies.yaml_text: 600,
        policies.settings: 200,
        policies.definitions: 200,
        policies.rules: 200,
        policies.questions: 300,
        commands.words: 1000,
        commands.scripts: 600,
        streams.frames: 1000,
        streams.replies: 600,
        streams.lines: 2000,
        streams.requests: 500,
        logs.exports: 100,
        logs.checkpoints: 100,
        logs.stores: 8,
        masking.text: 500,
        masking.values: 500,
    }.items()
}
INPUT_BYTES = 256


def seeded_inputs(count):
    return (random.Random(seed).randbytes(INPUT_BYTES) for seed in range(count))
