"""What the controller decides.

A handler gets a request, reads the state, and records a change for each thing that it decides. It returns the reply,
or a `Wait` if the call must be parked. An error that it raises reaches the caller with its type.
"""
