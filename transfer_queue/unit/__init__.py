"""A storage unit: a process that keeps extents in memory, and serves them as opaque bytes.

server.py          answers the clients' requests
frames.py          moves large extents to and from other hosts, as ZMQ frames
heartbeat.py       tells the controller how the unit is, and learns which extents to free
extents.py         knows where each extent lies, and says when its memory may be reused
table.py           writes down where each extent lies, for the unit's next process
locked_pages.py    keeps freed pages as they are while a client has them locked
spill.py           moves extents to disk when memory is full
repack.py          slides small extents together, so that whole pages come free
arena.py           divides a file into allocations, and counts its pages
huge_pages.py      gives large allocations huge pages
keeper.py          hands the unit's files and sockets to its keeper, and takes them up again after a restart
keeper_process.py  is the keeper: a tiny process that outlives the unit's
"""
