"""Plain statements of what the controller promises, each run against it over seeded sequences of steps."""
