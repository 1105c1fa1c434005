"""The objects that users hold: Gateway and Session."""
