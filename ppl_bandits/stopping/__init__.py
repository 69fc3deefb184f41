"""When the best arm may be named: the evidence against its rivals, and how much is enough."""
