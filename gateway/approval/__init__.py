"""Approval requests, their answers and grants, and the built-in prompt."""
