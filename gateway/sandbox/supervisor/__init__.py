"""The supervisor is a trusted process that watches a fork server and its workers.

It never runs a tool's code.
"""
