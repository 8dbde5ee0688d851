"""The addresses at which a Ray of our own listens, and the environment variables that go with each.

Whoever reaches Ray can get a deployment's token. So our Ray listens only on a loopback address, as the store on it
does, and it demands Ray's own token where the release has that feature.
"""

# This is not 127.0.0.1, because Ray's clients swap that for the host's outer address.
WITH_TOKEN = "127.0.0.2"
WITHOUT_TOKEN = "127.0.0.1"
# The store tells hosts apart by their addresses, so it takes a second node at this one for a second host.
SECOND_WITH_TOKEN = "127.0.0.3"

# What each process of that Ray needs in its environment, and so does each program that joins it.
VARIABLES = {
    WITH_TOKEN: {"RAY_AUTH_MODE": "token"},
    SECOND_WITH_TOKEN: {"RAY_AUTH_MODE": "token"},
    WITHOUT_TOKEN: {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},  # This makes Ray keep to 127.0.0.1 on any system.
}
