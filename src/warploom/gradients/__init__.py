"""Derives a kernel's backward kernel from its tile IR, in reverse mode."""
