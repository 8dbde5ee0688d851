"""What the controller knows. `state` holds it, `changes` lists the ways it can change, and `apply` makes them."""
