"""What the controller knows. It changes only by the records in `changes`, which the journal keeps."""
