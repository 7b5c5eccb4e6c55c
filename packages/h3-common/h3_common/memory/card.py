"""The device as a run will find it, and how the host loads weights onto it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import host
from ..host.patches import extra_models
from ..model.bounds import UNLIMITED
from .sizes import Clip


@dataclass(frozen=True)
class Card:
    total: int
    available: int  # free, and held by models that the host can unload
    weights: int
    blocks: int
    own_reserve: int  # the user's, or the host's default
    inference_floor: int  # what the host keeps free for any model
    host_estimate: Callable[[Clip], float] = lambda _: 0  # what it keeps free for this clip
    offloads: bool = True  # whether weights can stay in host memory
    dynamic: bool = False  # whether weights give way to an allocation, as under Dynamic VRAM
    weight_share: float = 0.0  # of the available memory, that weights get even against the host's estimate
    shared: bool = False  # whether the device's memory is the system's RAM
    free_ram: int = UNLIMITED
    withheld: int = 0  # available too, but beyond a limit that the user set
    taken: int = 0  # what other programs hold of the whole device, where such a limit has replaced `total`
    unread: str | None = None  # why the device's memory cannot be read: it then counts as unlimited
    limit: int = 0  # the user's, whether or not it is less than there is

    @classmethod
    def of(cls, patcher: Any, others: Sequence[Any] = ()) -> "Card":
        """For any model that the host loads, with the models that it loads beside it."""
        device, rules = patcher.load_device, host.memory.loading_rules()
        weights = sum(int(each.model_size()) for each in (patcher, *extra_models(patcher), *others))
        shared = device.type in ("cpu", "mps")  # the weights are in this memory already, and have nowhere to go
        try:
            (total, free), unread = host.memory.total_and_free(device), None
        except RuntimeError as error:
            total, free, unread = UNLIMITED, UNLIMITED, str(error)
        return cls(
            total=total,
            available=min(total, free + (weights if shared else host.memory.unloadable_bytes(device))),
            weights=weights,
            blocks=1,
            own_reserve=rules.reserve,
            inference_floor=rules.inference_floor,
            offloads=not shared and (patcher.is_dynamic() or not rules.keeps_all),
            dynamic=not shared and patcher.is_dynamic(),
            weight_share=rules.weight_share,
            shared=shared,
            free_ram=host.memory.system_ram()[1] + host.memory.unpinnable_bytes(),
            unread=unread,
        )

    @classmethod
    def for_sampling(cls, model: Any, others: Sequence[Any]) -> "Card":
        net = model.model.diffusion_model

        def host_estimate(clip: Clip) -> float:
            values = clip.video * net.latents_dim * 4 + clip.audio * (net.audio_latents_dim or 0)
            return model.model.memory_required([1, 1, values])

        return replace(cls.of(model, others), blocks=len(net.blocks), host_estimate=host_estimate)

    def within(self, limit: int) -> "Card":
        """The same card for a run that may use no more than `limit` bytes, weights included. 0 is no limit."""
        available = self.available + self.withheld
        taken = self.taken + self.total - self.available
        if not limit or limit >= available:
            return replace(self, total=available + taken, available=available, withheld=0, taken=0, limit=limit)
        withheld = 0 if self.unread else available - limit
        return replace(self, total=limit, available=limit, withheld=withheld, taken=taken, unread=None, limit=limit)

    @property
    def memory(self) -> str:
        return "RAM" if self.shared else "VRAM"

    @property
    def passing_room(self) -> int:
        """Weights that are not resident pass through: one block running, one arriving."""
        return min(self.weights, 2 * self.weights // self.blocks) if self.offloads else 0

    def loads(self, clip: Clip, reserve: int) -> int:
        """The bytes of weights that the host puts on the device, and that will not give way."""
        if not self.offloads:
            return self.weights
        if self.dynamic:
            return 0
        spare = self.available - reserve - self.inference_floor
        by_estimate = min(spare, self.available - reserve - self.host_estimate(clip))
        by_share = min((self.available + self.withheld) * self.weight_share, spare)
        return int(min(self.weights, max(0, by_estimate, by_share)))

    def resident(self, clip: Clip, reserve: int, working: int) -> int:
        """The bytes of weights on the device while a run holds `working` bytes there."""
        if not self.dynamic:
            return self.loads(clip, reserve)
        return min(self.weights, max(0, self.available - reserve - working))  # aimdo keeps its reserve free on top
