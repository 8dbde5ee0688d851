"""The command line of transfer_queue. It uses only the library's public names and `transfer_queue.admin`."""
