"""Questions that passes ask about a program. Nothing here changes it."""
