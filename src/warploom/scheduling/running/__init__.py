"""Runs a scenario on a GPU.

The calling process never touches the GPU. It starts the benchmarks' threads in child processes,
conducts them through pipes, and writes the logs, so no crash or hang can spoil those.
"""
