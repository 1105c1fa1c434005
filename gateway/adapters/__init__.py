"""Translation to and from other people's formats. Nothing here decides."""
