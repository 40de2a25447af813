"""Tensor and data parallelism: which devices a model is on, and the collectives between them."""

import functools
import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxinfer.errors import ModelError

T = TypeVar("T")

AXIS = "tensor"
DATA_AXIS = "data"
REPLICATED = PartitionSpec()  # every device has a copy


@dataclass(frozen=True)
class Placement:
    """The mesh that a model is on, and the axis that it is split along. A split array stacks its shards on axis 0."""

    mesh: Mesh | None = None  # None is JAX's default device
    axis: str | None = None  # the mesh axis that the model is split over; with None, each device has the whole model

    @classmethod
    def on(cls, mesh: Mesh | None) -> "Placement":
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise ModelError(f"mesh must come from jax.make_mesh, and is {mesh!r:.80}")
        if len(mesh.axis_names) > 1 and AXIS not in mesh.axis_names:
            raise ModelError(f"a mesh with several axes needs one named {AXIS!r}, and this has {list(mesh.axis_names)}")
        if mesh.is_multi_process and len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
            raise ModelError("a mesh that spans processes must have devices of all of them")
        axis = AXIS if AXIS in mesh.axis_names else mesh.axis_names[0]
        return cls(mesh, None if axis == DATA_AXIS else axis)

    @property
    def replicas(self) -> int:
        """The number of data-parallel copies of the model, which split a batch between them."""
        return self.mesh.shape.get(DATA_AXIS, 1) if self.mesh else 1

    def replica_meshes(self) -> list[Mesh]:
        """A mesh for each replica. Empty if there is only one replica, or the mesh spans hosts."""
        if self.mesh is None or self.replicas == 1 or self.spans_hosts:
            return []
        parts = np.split(self.mesh.devices, self.replicas, axis=self.mesh.axis_names.index(DATA_AXIS))
        return [Mesh(devices, self.mesh.axis_names, axis_types=self.mesh.axis_types) for devices in parts]

    def by_replica(self, program: Callable[[Any], T], rows: Any) -> T:
        """Inside `shard_map`: each replica runs the program on its share of the rows, and gets all the results."""
        if self.replicas == 1:
            return program(rows)
        batch = len(jax.tree.leaves(rows)[0])
        per_replica = -(-batch // self.replicas)
        local_rows = jnp.minimum(jax.lax.axis_index(DATA_AXIS) * per_replica + jnp.arange(per_replica), batch - 1)
        results = program(jax.tree.map(lambda x: x[local_rows], rows))
        return jax.tree.map(lambda x: jax.lax.all_gather(x, DATA_AXIS, tiled=True)[:batch], results)

    @property
    def shards(self) -> int:
        return self.mesh.shape[self.axis] if self.mesh and self.axis else 1

    @property
    def sharded(self) -> PartitionSpec:
        return PartitionSpec(self.axis)

    @property
    def replicated(self) -> "Placement":
        return replace(self, axis=None)

    @property
    def local_devices(self) -> list[Any]:
        return list(self.mesh.local_devices) if self.mesh else jax.local_devices()[:1]

    @property
    def spans_hosts(self) -> bool:
        return bool(self.mesh and self.mesh.is_multi_process)

    def shard_map(self, program: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Callable[..., Any]:
        """Runs a program on each device's shard. Its arguments and results are `sharded` or `REPLICATED`."""
        if self.mesh is None:
            return program
        mapped = jax.shard_map(program, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        if AxisType.Auto in self.mesh.axis_types:
            return mapped
        # On explicit axes, shard_map moves nothing by itself.
        shardings = jax.tree.map(functools.partial(NamedSharding, self.mesh), inputs)
        return lambda *arguments: mapped(*jax.reshard(arguments, shardings))

    def index(self) -> Array | int:
        """Inside `shard_map`: which shard this is."""
        return jax.lax.axis_index(self.axis) if self.axis else 0

    def all_reduce(self, x: Array) -> Array:
        return jax.lax.psum(x, self.axis) if self.axis else x

    def all_gather(self, x: Array) -> Array:
        """All the shards, side by side on the last axis."""
        return jax.lax.all_gather(x, self.axis, axis=x.ndim - 1, tiled=True) if self.axis else x

    def local_shards(self) -> dict[Any, int]:
        """The index of the shard on each of this host's devices. None stands for the default device."""
        if self.mesh is None or self.axis is None:
            return dict.fromkeys(self.local_devices if self.mesh else [None], 0)
        axis = self.mesh.axis_names.index(self.axis)
        return {
            device: index[axis] for index, device in np.ndenumerate(self.mesh.devices) if device in self.local_devices
        }

    def broadcast(self, value: T) -> T:
        """Returns host 0's value, which must be JSON-serializable. Every host must call this at the same point."""
        if not self.spans_hosts:
            return value
        data = np.frombuffer(json.dumps(value).encode(), np.uint8)
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
        padded = np.resize(data, max(256, 1 << size.bit_length()))  # few sizes, so few programs
        return json.loads(multihost_utils.broadcast_one_to_all(padded).astype(np.uint8)[:size].tobytes())

    def is_same_on_all_hosts(self, text: str) -> bool:
        checksums = multihost_utils.process_allgather(np.uint32(zlib.crc32(text.encode()))) if self.spans_hosts else [0]
        return len(np.unique(checksums)) == 1

    def assemble(self, on_devices: Iterable[Any]) -> Any:
        """Builds one pytree of global arrays from a pytree of shards for each of this host's devices."""

        def global_array(*arrays: Array) -> Array:
            if self.mesh is None:
                return arrays[0]
            shape = tuple(size * self.shards if axis == 0 else size for axis, size in enumerate(arrays[0].shape))
            sharding = NamedSharding(self.mesh, self.sharded if self.axis else REPLICATED)
            return jax.make_array_from_single_device_arrays(shape, sharding, list(arrays))

        return jax.tree.map(global_array, *on_devices)
