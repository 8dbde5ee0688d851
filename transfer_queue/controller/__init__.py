"""The controller knows which rows exist, which are ready for which task, and where their bytes are.

A request passes through four layers:

1. `server` reads it from a socket, and gives it to the machine with the time.
2. `machine` finds its handler. If the handler can't answer yet, the call is `parked` and tried again later.
3. A handler in `handlers/` reads the state, decides, and records each decision as a change.
4. `state/apply/` carries out the changes. The server writes them to the `journal` before it sends the answer.

Only `server` and `journal` do I/O, so the tests drive all the rest with no sockets and a clock of their own.
"""
