"""Loading a policy and deciding by it."""
