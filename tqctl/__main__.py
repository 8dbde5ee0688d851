"""Lets `python -m tqctl` run the command line."""

from tqctl.app import main

main()
