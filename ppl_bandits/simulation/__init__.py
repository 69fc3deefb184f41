"""Whole experiments, compiled and vectorised over runs."""
