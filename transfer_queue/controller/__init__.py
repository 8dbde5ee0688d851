"""The controller: which rows exist, which are ready for whom, and where their bytes are.

`machine` takes requests and the time, and gives replies, journal entries and orders; it has no I/O.
It decides through `rows`, `takes`, `shards` and `upkeep`, which change `store` only by recorded changes.
"""
