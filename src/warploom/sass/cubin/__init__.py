"""Cubins of sm_75 and later: reading them, making them and changing them."""
