import sys

# `-m` puts the working folder first, where a tool with a write grant could plant a module.
if not sys.flags.safe_path:
    del sys.path[0]

from gateway.cli import main

main()
