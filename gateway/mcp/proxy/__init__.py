"""The MCP proxy: an MCP server that sends every call through the runtime.

All of it runs on one event loop. Only a `Channel`, and the methods that pass on what an upstream
server says, may also be used from other threads.
"""
