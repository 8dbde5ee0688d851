"""A file for each command. A command gets a typed result, and hands it to `printer.show` with its view."""
