"""What outlives a process: sessions, budgets, requests and the log."""
