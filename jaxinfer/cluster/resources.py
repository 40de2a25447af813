"""A Ray worker's part of its machine."""

import sys

from jaxinfer.host import take_share


def take_assigned_share() -> None:
    """In a Ray actor, keeps the process to the cores that Ray gave it, and to that share of its node's memory.

    Ray only counts resources. Each model on a node would otherwise start a thread for every core, and size its cache by
    all the free memory.
    """
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized() and (context := ray.get_runtime_context()).get_actor_id()):
        return
    assigned = context.get_assigned_resources()
    [node] = [node["Resources"] for node in ray.nodes() if node["NodeID"] == context.get_node_id()]
    kind = "GPU" if assigned.get("GPU") else "CPU"
    if assigned.get(kind):
        share = assigned[kind] / node[kind]
        take_share(assigned.get("CPU") or share * node.get("CPU", 1), share * node["memory"])
