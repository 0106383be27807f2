"""The `xetile` command."""
