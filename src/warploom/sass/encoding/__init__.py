"""One instruction of sm_75 or later: its text to its 128 bits, and back."""
