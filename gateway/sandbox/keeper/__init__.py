"""The keeper: a trusted process that watches one template and its workers, and runs no tool."""
