"""Timings beside the peers, which write themselves into docs/speed.md."""
