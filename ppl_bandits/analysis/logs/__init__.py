"""From log files to checked tables."""
