"""The rules of `lower-to-threads`, one file for each kind of hardware."""
