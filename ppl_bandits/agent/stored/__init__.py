"""An agent whose ledger is in a database. docs/storage.md describes what it promises."""
