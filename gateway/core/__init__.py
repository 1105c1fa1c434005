"""The rules of a call's life, as pure functions of frozen values.

Nothing here does I/O, reads a clock or starts a thread. Read states.py first, then decide.py and
settle.py. runtime/orchestrator.py calls them, and docs/architecture.md explains the whole.
"""
