from transfer_queue.cluster.actors import get_placement_group

__all__ = ["get_placement_group"]
