import ray
from ray.util.placement_group import PlacementGroup

from transfer_queue.cluster import local
from transfer_queue.errors import TimedOut


def get_placement_group(num_ray_actors: int, num_cpus_per_actor: float = 1) -> PlacementGroup:
    """A bundle for each actor, spread over the nodes. The actors need no CPU, so it settles for what is free."""
    local.connect_or_start()
    free = ray.available_resources().get("CPU", 0)
    choices = [{"memory": 1.0}]
    if free >= num_ray_actors * num_cpus_per_actor > 0:
        choices.insert(0, {"CPU": num_cpus_per_actor})
    for bundle in choices:
        group: PlacementGroup = ray.util.placement_group([bundle] * num_ray_actors, strategy="SPREAD")
        if group.wait(5):
            return group
        ray.util.remove_placement_group(group)
    raise TimedOut(
        f"{num_ray_actors} bundles could not be placed; the cluster's free resources are {ray.available_resources()}"
    )
