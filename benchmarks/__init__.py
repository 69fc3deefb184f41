"""Timings and long statistical runs. Run each as `python -m benchmarks.NAME`."""
