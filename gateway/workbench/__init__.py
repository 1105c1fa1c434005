"""Writing, checking and trying out policies. Every verdict comes from the real core."""
