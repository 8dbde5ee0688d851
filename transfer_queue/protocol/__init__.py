"""What crosses between processes: the messages, their limits, and how cells and tags are written."""
