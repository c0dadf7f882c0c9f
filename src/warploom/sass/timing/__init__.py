"""When results are ready: filling control codes in, and checking them."""
