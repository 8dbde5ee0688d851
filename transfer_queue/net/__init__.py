"""Sockets. Nothing here knows what the messages mean.

- `stream` is the calling end of a TCP or unix connection, and `server` is the loop that serves those.
- `dealers` is the calling end of ZMQ, and `router` is a unit's serving end.
- `listening` opens every TCP listener, within the `ports` and `listen_on` settings.
- `pools` lends streams and dealers to one request at a time.
"""
