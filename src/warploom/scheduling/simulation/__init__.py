"""Predicts a scenario's logs with no GPU. docs/scheduling.md states the rules that it follows."""
