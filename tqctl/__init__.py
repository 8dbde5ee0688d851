"""The command line of transfer_queue. A module imports what is slow (Ray, numpy, Rich) only where it uses it."""
