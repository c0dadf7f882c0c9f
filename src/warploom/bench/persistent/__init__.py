"""Where persistent threads win: each use case conventional, persistent, and by today's rival."""
