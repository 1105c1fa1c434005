"""What a tool is: its definition, its types and its handler."""
