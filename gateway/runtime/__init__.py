"""Runs the pure core against real things: the policy, the store, tools and people.

Every way in uses `Runtime` (runtime.py) and `RuntimeSession` (session.py), with the values in
messages.py. The other modules are inner parts, and import-linter keeps the ways in out of them.
"""
