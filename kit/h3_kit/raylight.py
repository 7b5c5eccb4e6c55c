"""Two CPU workers on real Ray, joined by gloo, which offer the calls of Raylight's. Its own need GPUs and xDiT."""

import gc
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from h3_common import __file__ as library_file

from . import ROOT, host, sampling, weights

RANKS = 2
PATIENCE = timedelta(seconds=60)  # of a collective, as in Raylight


class Sampled(NamedTuple):
    clip: sampling.Clip
    evaluations: float


class Worker:
    """Holds a small model between runs. Where the workers share a clip or weights, each evaluation is a collective."""

    def __init__(self, rank: int, meeting_file: str) -> None:
        torch.set_num_threads(1)
        gc.disable()  # until all is imported
        host.boot()
        import comfy.utils
        from ray.experimental.tqdm_ray import tqdm

        if rank == 0:  # Raylight's first worker draws Ray's progress bar, which has few of tqdm's methods.
            comfy.utils.trange = lambda steps, **_: tqdm(range(steps))
        dist.init_process_group("gloo", f"file://{meeting_file}", PATIENCE, RANKS, rank)
        self.rank, self.model = rank, weights.shallow()
        net = self.model.model.diffusion_model
        self._whole_forward, net._forward = net._forward, self._forward
        self.arrange()
        gc.freeze()
        gc.enable()

    def arrange(self, side_by_side: bool = False, fsdp: bool = False, noise: float = 0.0) -> None:
        """`noise` is added to this worker's own copy of each answer."""
        self._side_by_side, self._fsdp, self._noise = side_by_side, fsdp, noise

    def get_parallel_dict(self) -> dict[str, Any]:
        return {"is_fsdp": self._fsdp}

    def get_exec_group_info(self) -> dict[str, Any]:
        return {"dp_rank": self.rank if self._side_by_side else 0}

    def model_function_runner(self, function: Callable[..., Any], *args: Any) -> None:
        self.model = function(self.model, *args)

    def model_function_runner_get_values(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.model, *args)

    def custom_sampler_advanced(self, guider: dict[str, Any], job: sampling.Job, on_step: Any = None) -> Sampled:
        """`guider` holds the RAY_ACTORS, as Raylight's does, so these must survive the way here."""
        self._draws = torch.Generator().manual_seed(0)
        with sampling.blocks_run(self.model) as ran:
            clip = sampling.sample(self.model, job, on_step)
        return Sampled(clip, len(ran) / len(self.model.model.diffusion_model.blocks))

    def _forward(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        answers = self._whole_forward(*args, **kwargs)
        if not self._side_by_side:
            answers = [self._gathered(answer) for answer in answers]
        elif self._fsdp:
            dist.barrier()
        return [answer + self._noise * torch.randn(answer.shape, generator=self._draws) for answer in answers]

    def _gathered(self, answer: Tensor) -> Tensor:
        """Each worker gives its share of the values."""
        shares = [share.clone() for share in answer.flatten().chunk(RANKS)]
        dist.all_gather(shares, shares[self.rank].clone())
        return torch.cat(shares).view_as(answer)


@contextmanager
def local_ray() -> Iterator[Any]:
    """The module `ray`, started on loopback. Like Raylight's, its workers have no pack on their path."""
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to 127.0.0.1.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray leaves one in the home folder
        "GLOO_SOCKET_IFNAME": "lo" if Path("/sys/class/net/lo").exists() else "lo0",
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "kit", Path(library_file).parents[1]])),
    }
    # A short folder, because its sockets' paths may have only 107 bytes.
    with mock.patch.dict(os.environ, environment), tempfile.TemporaryDirectory(prefix="ray") as folder:
        import ray

        # Even with the dashboard and the statistics off, that server would ask the clouds' metadata addresses.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init("local", num_cpus=0, include_dashboard=False, object_store_memory=80 * 2**20, _temp_dir=folder)
        try:
            yield ray
        finally:
            ray.shutdown()


def start_workers(ray: Any, folder: Path) -> dict[str, Any]:
    """A RAY_ACTORS. `folder` must be a new one."""
    workers = [ray.remote(num_cpus=0)(Worker).remote(rank, str(folder / "meeting")) for rank in range(RANKS)]
    return {"workers": workers}
