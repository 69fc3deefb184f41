"""Between an agent and the document that `storage` keeps. docs/saving.md describes the format."""
