"""Code that shares a process with tools. The host trusts nothing that this code sends."""
