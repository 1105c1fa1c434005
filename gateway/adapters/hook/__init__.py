"""Claude Code's hooks: the gateway decides and records, and Claude Code runs the tool."""
