"""The front end, which all targets share: text to statements, and the directives."""
