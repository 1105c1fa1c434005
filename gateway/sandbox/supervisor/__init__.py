"""The supervisor: a trusted process that watches one fork server and its workers, and runs no tool."""
