"""Tools that several tests use. Workers import this module, so it imports little."""

import os
import subprocess
import time


def hang_with_child(marker: str) -> None:
    """The child leaves the session, loses its parent and holds stdout."""
    script = (
        f"(setsid sh -c 'echo $$ > {marker}.part; mv {marker}.part {marker}; exec sleep 100' &)"
    )
    subprocess.run(script, shell=True)
    time.sleep(100)


def own_pid() -> int:
    return os.getpid()
