"""From a launcher's variables and a platform's presets to libtpu's, for one process a device.

`devices` are the generations of the host's TPU devices. A result's variables replace what is set,
and an empty one is to be removed.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from _systole.chips import GENERATIONS, Generation
from _systole.variables import BASE_PORT, TOPOLOGY

# The first chips of a host, on its grid.
_HOST_GRIDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}
_USE_TORCHRUN = "Launch with torchrun, one process a chip."
_MEGASCALE_PORT = 8081
_MEGASCALE = ("NUM_SLICES", "SLICE_ID", "COORDINATOR_ADDRESS", "PORT")


class HostsUnknown(ValueError):
    pass


def number(known: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = known.get(name)
    if not text and default is not None:
        return default
    if not text:
        raise ValueError(f"The launch variable {name} is not set. {_USE_TORCHRUN}")
    is_count = name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "MEGASCALE_NUM_SLICES")
    if not text.isdecimal() or (is_count and int(text) == 0):
        raise ValueError(f"The launch variable {name} cannot be {text!r}. {_USE_TORCHRUN}")
    return int(text)


def for_lone_process(known: Mapping[str, str], devices: Sequence[str]) -> dict[str, str]:
    """Keeps a script with no launcher to its own host, where it would wait for a pod's others."""
    generation = _generation(known, devices)
    listed = _visible(known, len(devices))
    chips = max((len(listed) or len(devices)) // generation.devices_per_chip, 1)
    if chips not in _HOST_GRIDS:
        raise ValueError(f"{chips} chips are no rectangle. List others in TPU_VISIBLE_CHIPS.")
    grid = _joined(_host_grid(known, chips, len(devices) // generation.devices_per_chip))
    unset = ["TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT", "CLOUD_TPU_TASK_ID"]
    return _described(known, generation, chips, ["localhost"], 0) | {
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": grid,
        "TPU_CHIPS_PER_HOST_BOUNDS": grid,
        **dict.fromkeys(unset + [f"MEGASCALE_{name}" for name in _MEGASCALE], ""),
    }


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a rank is in its job. Hosts are counted within a slice."""

    local_rank: int
    ranks_here: int
    host: int
    hosts: int
    slice: int
    slices: int

    @staticmethod
    def of(known: Mapping[str, str]) -> "Place":
        world, ranks_here = number(known, "WORLD_SIZE"), number(known, "LOCAL_WORLD_SIZE")
        local_rank = number(known, "LOCAL_RANK")
        if local_rank >= ranks_here or world % ranks_here:
            raise ValueError(
                f"LOCAL_RANK={local_rank}, LOCAL_WORLD_SIZE={ranks_here} and WORLD_SIZE={world} do "
                f"not describe hosts with equal numbers of ranks. {_USE_TORCHRUN}"
            )
        if world == ranks_here:
            return Place(local_rank, ranks_here, 0, 1, 0, 1)
        slices = number(known, "MEGASCALE_NUM_SLICES", 1)
        hosts, left_over = divmod(world // ranks_here, slices)
        if left_over:
            raise ValueError(
                f"MEGASCALE_NUM_SLICES={slices}, but the job's {world // ranks_here} hosts do not "
                "make that many equal slices. Launch on every host of each slice."
            )

        def index(name: str, count: int, what: str) -> int:
            if (value := number(known, name)) >= count:
                raise ValueError(f"{name}={value}, but the world has only {count} {what}.")
            return value

        # Without the platform's word, torchrun's nodes are taken to go slice by slice.
        if known.get("TPU_WORKER_ID"):
            host = index("TPU_WORKER_ID", hosts, "hosts a slice")
        else:
            host = index("GROUP_RANK", hosts * slices, "hosts") % hosts
        if slices == 1:
            own_slice = 0
        elif known.get("MEGASCALE_SLICE_ID"):
            own_slice = index("MEGASCALE_SLICE_ID", slices, "slices")
        else:
            own_slice = index("GROUP_RANK", hosts * slices, "hosts") // hosts
        return Place(local_rank, ranks_here, host, hosts, own_slice, slices)


def for_rank(known: Mapping[str, str], devices: Sequence[str], own_host: str) -> dict[str, str]:
    """What this process needs to join its slice. `own_host` is the name that libtpu listens on."""
    place, generation = Place.of(known), _generation(known, devices)
    listed = _visible(known, len(devices))
    # One device is this rank's own, chosen by its launcher or by a parent process.
    usable = listed if len(listed) > 1 else [str(device) for device in range(len(devices))]
    grid = _slice_grid(known, generation, place, len(devices), len(usable))
    names = _host_names(known, place.hosts, own_host)
    addresses = _addresses(known, names, place.ranks_here)
    task = place.host * place.ranks_here + place.local_rank
    cores = [generation.devices_per_chip] * (generation.devices_per_chip > 1)
    bounds, one = _joined([*grid, *cores]), _joined([1] * (3 + len(cores)))
    own = listed[0] if len(listed) == 1 else usable[place.local_rank]
    return _described(known, generation, math.prod(grid), names, place.host) | {
        # To libtpu, each process is a host with one device.
        "TPU_PROCESS_BOUNDS": bounds,
        "TPU_HOST_BOUNDS": bounds,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": one,
        "TPU_CHIPS_PER_HOST_BOUNDS": one,
        "TPU_PROCESS_ADDRESSES": ",".join(addresses),
        "TPU_PROCESS_PORT": addresses[task].rpartition(":")[2],
        "CLOUD_TPU_TASK_ID": str(task),
        "TPU_VISIBLE_CHIPS": own,
        "TPU_VISIBLE_DEVICES": own,
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        **_megascale(known, place),
    }


def _generation(known: Mapping[str, str], devices: Sequence[str]) -> Generation:
    generation, preset = GENERATIONS[devices[0]], known.get("TPU_ACCELERATOR_TYPE", "")
    named = [name for name, x in GENERATIONS.items() if preset.startswith(f"{x.accelerator_type}-")]
    if named and named != [devices[0]]:
        raise ValueError(
            f"TPU_ACCELERATOR_TYPE={preset}, but this host's chips are {devices[0]}. Unset it."
        )
    return generation


def _visible(known: Mapping[str, str], present: int) -> list[str]:
    name = "TPU_VISIBLE_CHIPS" if known.get("TPU_VISIBLE_CHIPS") else "TPU_VISIBLE_DEVICES"
    listed = known.get(name, "").replace(",", " ").split()
    if len(set(listed)) < len(listed) or not set(listed) <= set(map(str, range(present))):
        raise ValueError(
            f"{name}={known[name]}, but it must list this host's devices, 0 to {present - 1}, "
            "each at most once."
        )
    return listed


def _described(
    known: Mapping[str, str], generation: Generation, chips: int, names: Sequence[str], host: int
) -> dict[str, str]:
    """With these, libtpu has nothing to ask the cloud's metadata server. GKE sets the same."""
    variables = {
        "TPU_SKIP_MDS_QUERY": known.get("TPU_SKIP_MDS_QUERY") or "1",
        "TPU_ACCELERATOR_TYPE": f"{generation.accelerator_type}-{chips * generation.cores}",
        "TPU_WORKER_ID": str(host),
        "TPU_WORKER_HOSTNAMES": ",".join(names),
    }
    preset = _grid(known, "TPU_TOPOLOGY")
    # They describe a larger slice, of which the job has one host.
    if preset and math.prod(preset) != chips:
        variables |= dict.fromkeys(["TPU_TOPOLOGY", "TPU_TOPOLOGY_WRAP", "TPU_TOPOLOGY_ALT"], "")
    return variables


def _host_grid(known: Mapping[str, str], chips: int, present: int) -> tuple[int, ...]:
    preset = _grid(known, "TPU_CHIPS_PER_HOST_BOUNDS")
    return preset if preset and math.prod(preset) == chips == present else _HOST_GRIDS[chips]


def _slice_grid(
    known: Mapping[str, str], generation: Generation, place: Place, present: int, usable: int
) -> tuple[int, ...]:
    """Of chips."""
    ranks_here, hosts, cores = place.ranks_here, place.hosts, generation.devices_per_chip
    if ranks_here > usable:
        raise ValueError(
            f"This host has {ranks_here} ranks but only {usable} TPU "
            f"{'chips' if cores == 1 else 'cores'}. Each rank needs its own: pass "
            f"--nproc-per-node {usable}."
        )
    if ranks_here / cores not in _HOST_GRIDS or (hosts > 1 and ranks_here != present):
        raise ValueError(
            f"{ranks_here} ranks on each of {hosts} hosts do not fit the topology: they must be a "
            f"rectangle of whole chips, and whole hosts if several. Pass --nproc-per-node {usable}."
        )
    host_grid = _host_grid(known, ranks_here // cores, present // cores)
    if hosts == 1:
        return host_grid
    chips = hosts * ranks_here // cores
    grid: Sequence[int] | None = TOPOLOGY.read(known) or _grid(known, "TPU_TOPOLOGY")
    if not grid and (by_host := _grid(known, "TPU_HOST_BOUNDS")):
        grid = [a * b for a, b in zip(by_host, host_grid, strict=True)]
    grid = grid or _usual_grid(generation, host_grid, chips)
    if math.prod(grid) != chips or any(a % b for a, b in zip(grid, host_grid, strict=True)):
        raise ValueError(
            f"A {'world' if place.slices == 1 else 'slice'} of {hosts * ranks_here} ranks does not "
            f"fit the topology {_joined(grid, 'x')}, whose hosts have {_joined(host_grid, 'x')} "
            "chips. Launch one process for each device of the slice, or give its shape in "
            "TORCH_TPU_TOPOLOGY, as in 4x4."
        )
    return tuple(grid)


def _usual_grid(generation: Generation, host_grid: Sequence[int], chips: int) -> list[int]:
    """The cloud's usual slices double the last of their shortest sides."""
    grid, axes = list(host_grid), (1, 0) if generation.is_flat else (2, 1, 0)
    while math.prod(grid) < chips:
        grid[min(axes, key=grid.__getitem__)] *= 2
    return grid


def _host_names(known: Mapping[str, str], hosts: int, own_host: str) -> list[str]:
    if hosts == 1:
        return [own_host]
    if not known.get("TPU_WORKER_HOSTNAMES"):
        raise HostsUnknown(
            "On several hosts, call init_process_group() before the tpu device is used, or list "
            "the hosts in TPU_WORKER_HOSTNAMES."
        )
    if len(names := known["TPU_WORKER_HOSTNAMES"].replace(",", " ").split()) != hosts:
        raise ValueError(
            f"A slice of {hosts} hosts does not fit the topology: TPU_WORKER_HOSTNAMES lists "
            f"{len(names)}. Launch on every host of the slice."
        )
    return names


def _addresses(known: Mapping[str, str], names: Sequence[str], ranks_here: int) -> list[str]:
    """Platforms preset these for one process a host. Only a list for each rank is meant for us."""
    preset = known.get("TPU_PROCESS_ADDRESSES", "").split(",")
    hosts, _, ports = zip(*(address.rpartition(":") for address in preset), strict=True)
    fits = len(set(hosts)) == len(names) and len(preset) == len(names) * ranks_here
    if fits and all(port.isdecimal() for port in ports):
        return preset
    port = BASE_PORT.read(known)
    return [f"{name}:{port + i}" for name in names for i in range(ranks_here)]


def _megascale(known: Mapping[str, str], place: Place) -> dict[str, str]:
    """MegaScale joins slices over the data centre's network. Each process has a port there too."""
    values: Sequence[object] = [""] * len(_MEGASCALE)
    if place.slices > 1:
        port = number(known, "MEGASCALE_PORT", _MEGASCALE_PORT)
        coordinator = known.get("MEGASCALE_COORDINATOR_ADDRESS") or known.get("MASTER_ADDR")
        if not coordinator:
            raise ValueError(
                "Name the first host of the first slice in MEGASCALE_COORDINATOR_ADDRESS."
            )
        address = coordinator if ":" in coordinator else f"{coordinator}:{port}"
        values = [place.slices, place.slice, address, port + place.local_rank]
    return {f"MEGASCALE_{name}": str(x) for name, x in zip(_MEGASCALE, values, strict=True)}


def _grid(known: Mapping[str, str], name: str) -> tuple[int, int, int] | None:
    """One of libtpu's variables that is written like our own topology."""
    return dataclasses.replace(TOPOLOGY, name=name).read(known)


def _joined(sides: Sequence[int], separator: str = ",") -> str:
    return separator.join(map(str, sides))
