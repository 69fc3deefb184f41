"""Decisions whose rewards come late: how long those take, and what the silence so far is worth."""
