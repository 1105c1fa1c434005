"""Starts the hook or its daemon under `python -I -S`, with only installed code to import.

PYTHONPATH and .pth files often name a project's own folders. A module that the agent wrote there,
such as `sitecustomize`, would otherwise run inside its guard.
"""

import os
import site
import sys


def _library_folders() -> list[str]:
    """What `site` would add, without the folders and code of .pth files."""
    environment = os.path.dirname(os.path.dirname(sys.executable))
    marker = os.path.join(environment, "pyvenv.cfg")
    shared = [site.getusersitepackages(), *site.getsitepackages([sys.base_prefix])]
    if not os.path.isfile(marker):
        return shared
    sys.prefix = sys.exec_prefix = environment
    with open(marker, "rb") as file:
        shares = b"include-system-site-packages=true" in file.read().lower().replace(b" ", b"")
    return [*site.getsitepackages([environment]), *(shared if shares else ())]


def main() -> None:
    sys.path += _library_folders()
    # An editable install lies elsewhere. Only the package is taken from there.
    sys.path.insert(0, __file__.rsplit(os.sep, 4)[0])
    from gateway.adapters.hook import client

    del sys.path[0]
    if sys.argv[1:2] == ["daemon"]:
        from gateway.adapters.hook import daemon

        daemon.main(*sys.argv[2:])
    elif options := client.plain_options(sys.argv[3:]):  # after `hook claude-code`
        client.leave(client.relay(*options))
    else:
        print("gateway: this command is damaged. Run `gateway hook install`.", file=sys.stderr)
        sys.exit(client.BLOCK)


if __name__ == "__main__":
    main()
