"""Code that shares a process with tools. Nothing that it sends out is trusted."""
