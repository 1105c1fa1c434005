"""The life of a call, written once."""
