"""A user's Python file as the command line and the pad run it, and its kernels' sample inputs."""
