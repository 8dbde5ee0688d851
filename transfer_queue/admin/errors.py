"""The errors of finding and starting a deployment. Each has a class of its own, so that a tool can give its remedy."""

from pathlib import Path

from transfer_queue.errors import ConfigError, TransferQueueError, Unreachable


class NoDeployment(Unreachable):
    """There is no sign of a deployment with this name."""


class DeploymentGone(Unreachable):
    """The deployment has a record, but its controller no longer answers."""


class OnAnotherHost(Unreachable):
    """Another host wrote the deployment's record, and this host can't tell whether the deployment still runs."""

    record_path: Path  # the file to remove if that host is gone for good


class NameInUse(TransferQueueError):
    """A deployment with this name is up on another Ray cluster than the one that was asked for."""


class RayAddressIsURL(ConfigError):
    """RAY_ADDRESS is a URL, as for Ray Jobs, which does not say where the cluster can be joined."""
