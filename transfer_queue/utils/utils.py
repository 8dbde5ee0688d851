"""`get_placement_group`, for programs that start the store's actors themselves."""

import ray
from ray.util.placement_group import PlacementGroup

from transfer_queue.cluster import local
from transfer_queue.errors import TimedOut

_PLACEMENT_SECONDS = 5
_SMALLEST_BUNDLE = {"memory": 1.0}  # Ray refuses an empty bundle.


def get_placement_group(num_ray_actors: int, num_cpus_per_actor: float = 1) -> PlacementGroup:
    """Returns a bundle for each actor, spread over the nodes.

    The actors need no CPU, so the bundles have none if the cluster can't spare them.
    """
    local.connect_or_start()
    wanted_cpus = num_ray_actors * num_cpus_per_actor
    free_cpus = ray.available_resources().get("CPU", 0)
    bundles_to_try = []
    if 0 < wanted_cpus <= free_cpus:
        bundles_to_try.append({"CPU": num_cpus_per_actor})
    bundles_to_try.append(_SMALLEST_BUNDLE)

    for bundle in bundles_to_try:
        group: PlacementGroup = ray.util.placement_group([bundle] * num_ray_actors, strategy="SPREAD")
        if group.wait(_PLACEMENT_SECONDS):
            return group
        ray.util.remove_placement_group(group)
    raise TimedOut(
        f"{num_ray_actors} bundles could not be placed; the cluster's free resources are {ray.available_resources()}"
    )
