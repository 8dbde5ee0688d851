"""Lets one test drive either form of a call."""

import asyncio


class Calls:
    """The calls of a client or of the module: `blocking`, or `async` with a new loop for each."""

    def __init__(self, owner, form):
        self._owner, self._form = owner, form

    def __getattr__(self, name):
        if self._form == "blocking":
            return getattr(self._owner, name)
        return lambda *args, **kwargs: asyncio.run(getattr(self._owner, f"async_{name}")(*args, **kwargs))
