"""An agent in a file. docs/saving.md describes the format."""
