"""Hardened file, command and HTTP tools."""
