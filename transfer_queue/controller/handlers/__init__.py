"""What the controller decides. A handler reads the state, records changes, and returns a reply or a `Wait`."""
