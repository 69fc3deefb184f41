"""Saved files: their container, the saved forms of samplers and policies, and the migrations."""
