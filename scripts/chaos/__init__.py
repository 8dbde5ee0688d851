"""Runs clients on two hosts through a seeded series of faults, and checks what they saw."""
