"""Answers for an operator. Nothing here changes the state."""
