"""Each call of the client is written once, as a generator, and two drivers can run it.

Such a generator is an *operation*. Between its yields, it does short blocking I/O. It yields one of the `steps` when it
must wait for something that may take long, and wherever it matters whether the caller has given up.

`blocking` runs an operation on the caller's thread. `asynchronous` runs the stretches between the yields on worker
threads, and does the waiting on the event loop. So no loop owns a socket, a large copy stalls no loop, and a parked
take holds no thread. When the caller gives up, the driver closes the generator, and its `finally` blocks clean up.
"""
