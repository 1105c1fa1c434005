"""Small pieces that every layer shares. Sandboxed workers import these, so they stay light."""
