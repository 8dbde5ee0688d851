"""Sockets: TCP and unix streams, pools of them, the servers' loop, and ZMQ."""
