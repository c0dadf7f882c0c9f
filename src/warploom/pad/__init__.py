"""The pad: a page that shows a kernel's assembly as it is typed, and the server behind it."""
