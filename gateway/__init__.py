"""Checks, approves, sandboxes and records every tool call that an LLM agent makes."""
