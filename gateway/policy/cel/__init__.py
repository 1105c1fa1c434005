"""CEL expressions: checked against the tools at load, and evaluated so that a fault denies."""
