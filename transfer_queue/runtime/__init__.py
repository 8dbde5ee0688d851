"""What any process of the store needs from its host: threads, buffers, the C library and a folder."""
