"""Mode `sparse` in one model call: which attention is sparse, and when the rows are moved."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import tuning
from .._common.run.layer import BLOCK_ARGUMENTS, BlockArgs
from ..reference import PICTURE, REFERENCE_VIDEO, SOUND, Errors, Reference, Sample, fused, root_mean
from . import sol
from .choice import Choice, Roughness, choose, pays, roughness
from .order import Order, permute_, pieces_of

# Why attention stayed dense. The receipt has the words.
SHORT, NO_ALLOWANCE, DENSE_START, NO_GAIN, TOO_ROUGH = "short", "no allowance", "start", "no gain", "too rough"
UNKNOWN_ROWS, MASKED, IN_PARTS, IN_GROUPS = "unknown rows", "masked", "in parts", "in groups"


def checked_queries(order: Order, heads: int) -> Sample:
    """Places in the order. Reference video takes its share from the picture's, so that the check costs no more."""
    sound = tuning.CHECKED_SOUND_QUERIES
    video = tuning.CHECKED_QUERIES // heads - sound
    reference = video // 3 * (REFERENCE_VIDEO in order.streams)
    most = {PICTURE: video - reference, REFERENCE_VIDEO: reference, SOUND: sound}
    return Sample.of(order.streams, heads, order.device, most)


@dataclass
class SparseBlock:
    """One block's sparse attention, with its check and its trial of the forms.

    H3 Low VRAM hands the heads over in groups, and the clip must not depend on how many. So all that is done with a
    head follows from earlier steps and from the heads before it.
    """

    order: Order
    sample: Sample  # rows of q, for all of the block's heads
    copies: Tensor | None  # the rows in the kernel's order, if q, k and v do not come in it
    ceiling: float
    choice: Choice | None  # None if the block is dense, and only tries the forms
    to_try: Sequence[str]
    heads_seen: int = 0
    dense_heads: int = 0  # that were computed again, as their error did not fit under the ceiling
    # Squared errors by stream: each head's as the kernel answered, and in the trial of each form.
    _answered: list[list[float]] = field(default_factory=list)
    _tried: dict[str, list[list[float]]] = field(default_factory=dict)
    _spent: dict[str, float] = field(default_factory=dict)  # their sum over the heads that stay sparse

    @property
    def heads_left(self) -> int:
        return len(self.sample.rows) - self.heads_seen

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dense: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """The next heads, from `[1, heads, rows, head_dim]` to `[1, rows, heads × head_dim]`."""
        assert self.choice
        reference = self._reference(q, k, v)
        self.try_forms(q, k, v)
        result = self._sparse(q, k, v, self.choice.form, self.choice.kept)
        for head, squared_errors in enumerate(reference.squared_errors(result).tolist()):
            if not self._admits(squared_errors):
                result.unflatten(2, (q.shape[1], -1))[:, :, head] = dense(*(x[:, head : head + 1] for x in (q, k, v)))
                self.dense_heads += 1
        return result

    def try_forms(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Call this once for each group of heads. The block's first few stand for all."""
        heads = min(q.shape[1], math.ceil(len(self.sample.rows) / tuning.TRIED_ONE_IN) - self.heads_seen)
        count = q.shape[1]
        if self.to_try and heads > 0:
            q, k, v = (x[:, :heads] for x in (q, k, v))
            reference = self._reference(q, k, v)
            tried = [reference.squared_errors(self._sparse(q, k, v, form, tuning.TRIED_KEPT)) for form in self.to_try]
            for form, squared_errors in zip(self.to_try, torch.stack(tried).tolist(), strict=True):
                self._tried.setdefault(form, []).extend(squared_errors)
        self.heads_seen += count

    def outcome(self, known: Roughness) -> tuple[Roughness, Errors]:
        """What is now known of the block, and the errors of its answer. They are infinite if the kernel gave noise."""
        streams, learnt = self.sample.counts, {form: value for form, value in known.items() if form not in self._tried}
        for form, squared_errors in self._tried.items():
            if not _is_noise(errors := root_mean(streams, squared_errors)):
                learnt[form] = roughness(_in_the_videos(errors), tuning.TRIED_KEPT)
        if not self.choice:
            return learnt, {}
        if _is_noise(errors := root_mean(streams, self._answered)):
            return learnt, dict.fromkeys(streams, math.inf)
        # All heads have now told how rough the block is. The trial still says how the forms compare.
        measured = roughness(_in_the_videos(errors), self.choice.kept)
        factor = measured / learnt.get(self.choice.form, measured)
        left = {stream: math.sqrt(self._spent.get(stream, 0) / self.heads_seen) for stream in streams}
        return {form: value * factor for form, value in learnt.items()}, left

    def _reference(self, q: Tensor, k: Tensor, v: Tensor) -> Reference:
        return Reference(q, k, v, self.sample.of_heads(self.heads_seen, q.shape[1]), fused)

    def _sparse(self, q: Tensor, k: Tensor, v: Tensor, form: str, kept: float) -> Tensor:
        return sol.attend(q, k, v, form, kept, self.order.exact_tiles, self.copies)

    def _admits(self, squared_errors: list[float]) -> bool:
        """Whether the next head's error fits the block's allowance, less what is held back for the later heads."""
        self._answered.append(squared_errors)
        heads, later = len(self.sample.rows), len(self.sample.rows) - len(self._answered)
        allowance = (heads - tuning.HELD_BACK * later) * (tuning.CEILING_SLACK * self.ceiling) ** 2
        by_stream = zip(self.sample.counts, squared_errors, strict=True)
        spent = {stream: self._spent.get(stream, 0) + error for stream, error in by_stream}
        if fits := max(spent.values()) <= allowance:
            self._spent = spent
        return fits


def _is_noise(errors: Errors) -> bool:
    """The sound's queries see every key, so their error is the kernel's own."""
    return errors.get(SOUND, 0) > tuning.NOISE_ERROR or math.inf in errors.values()


def _in_the_videos(errors: Errors) -> float:
    return max(error for stream, error in errors.items() if stream != SOUND)


@dataclass(frozen=True)
class SparseSettings:
    ceiling: float
    from_rows: int
    sparse_references: bool
    forms: tuple[str, ...]  # that this kitchen has
    idle_rows: int  # what a call on a few heads wastes of this card, in keys for each query


@dataclass
class SparseCall:
    settings: SparseSettings
    heads: int  # of a whole block
    device: torch.device
    layout: Any  # the host's `PackedLayout`, or None
    known: dict[str, Roughness]  # by `name_of`, from the run's earlier calls
    condition: str
    step: int
    age: int  # in steps. The first sparse step has 1, and the one before it 0.
    steps_left: int  # after this one
    may_move: bool  # whether no other pack's code in the blocks can read rows by position
    calls: int  # the most in which a block hands its heads over
    blocks: list[tuple[int, str, SparseBlock]] = field(default_factory=list)  # each with its index and name
    why_dense: str = ""
    in_order: bool = False  # whether the hidden state is in the kernel's order now
    _rope: tuple[Tensor, Tensor] | None = None  # the host's table, and the same in that order
    _hosts_arguments: BlockArgs = field(default_factory=dict)
    _moved_here: bool = False  # whether the running block's input came in the host's order

    @cached_property
    def order(self) -> Order:
        return Order.of(pieces_of(self.layout, self.settings.sparse_references), self.device)

    @cached_property
    def _sample(self) -> Sample:
        return checked_queries(self.order, self.heads)

    @cached_property
    def _usual(self) -> Roughness:
        return {form: tuning.FORMS[form].usual_roughness for form in self.settings.forms}

    def name_of(self, index: int, own: bool) -> str:
        """Attention in the block's slot that is not its `own` is another network's, such as a control block's."""
        return f"{self.condition} {index}" + " beside" * (not own)

    def roughness_of(self, name: str) -> Roughness:
        return self.known.get(name, self._usual)

    def block_for(self, index: int, own: bool, q: Tensor, k: Tensor, plain: bool) -> SparseBlock | None:
        """The block that these heads belong to, or None if they are only to be dense."""
        name, rows = self.name_of(index, own), k.shape[-2]
        if obstacle := self._obstacle(rows) or (not plain and MASKED) or (not self._is_whole(q, k) and IN_PARTS):
            self.why_dense = obstacle
            return None
        if self.blocks and self.blocks[-1][1] == name and self.blocks[-1][2].heads_left >= q.shape[1]:
            return self.blocks[-1][2]
        choice, to_try = self._plan(name)
        if not choice:
            self.why_dense = TOO_ROUGH if self.age > 0 else DENSE_START
            if not to_try:
                return None
        # Where the rows could not be moved, only reference video makes copies of q, k and v worth their time.
        copies = self.order.rows if not self.in_order and self.order.moves_pieces else None
        sample = self._sample if copies is None else self._sample._replace(rows=copies[self._sample.rows])
        self.blocks.append(
            (index, name, SparseBlock(self.order, sample, copies, self.settings.ceiling, choice, to_try))
        )
        return self.blocks[-1][2]

    def enter_block(self, index: int, args: BlockArgs) -> None:
        """Put the hidden state, the rotation table and the modulation in the kernel's order, if the block needs it."""
        wanted = self.in_order or (self._may_move(args) and any(self._plan(self.name_of(index, own=True))))
        if not wanted or (segments := self.order.moved(args["mod_segments"])) is None:
            return
        self._moved_here, self.in_order = not self.in_order, True
        if self._moved_here:
            permute_(args["img"], self.order.rows)
        if self._rope is None or self._rope[0] is not args["rope_freqs"]:
            self._rope = args["rope_freqs"], args["rope_freqs"][:, self.order.rows]
        self._hosts_arguments = {name: args[name] for name in ("mod_segments", "rope_freqs")}
        args.update(mod_segments=segments, rope_freqs=self._rope[1])

    def leave_block(self, args: BlockArgs, result: BlockArgs, is_read: bool) -> None:
        """The rows go back to their places only if the result `is_read` by more than the next block."""
        args.update(self._hosts_arguments)
        if self._moved_here and args["img"].data_ptr() != result["img"].data_ptr():
            permute_(args["img"], self.order.places)
        if is_read:
            permute_(result["img"], self.order.places)
            self.in_order = False

    def frames_to_be_sparse(self) -> int | None:
        """The length from which a clip of this width and height would reach `sparse_from_rows`."""
        if self.why_dense != SHORT or self.layout is None:
            return None
        frames, lines, columns = next(piece.grid for piece in reversed(self.order.starts) if piece.grid)
        needed = frames + math.ceil((self.settings.from_rows - self.order.length) / (lines * columns))
        return 5 + 17 * math.ceil((needed - 2) / 5)  # H3 encodes 5 frames as 2, and each further 17 as 5.

    def _obstacle(self, rows: int) -> str:
        if not self.settings.ceiling:
            return NO_ALLOWANCE
        if rows < self.settings.from_rows:
            return SHORT
        # Guidance may append text after the picture, and another pack may drop rows. Then no row's kind is known.
        if self.layout is None or rows != self.layout.seq_len:
            return UNKNOWN_ROWS
        if self.age < 0 or self.age + self.steps_left < 1:
            return DENSE_START
        return self._why_no_gain

    @cached_property
    def _why_no_gain(self) -> str:
        """Nothing is even tried unless a usual block would earn its trials back in one step."""
        trials = len(self.settings.forms)
        if not pays(tuning.LEAST_COST, self.order.length, self.order.sparse_pairs):
            return NO_GAIN
        if not self._choose(self._usual, 1 + trials):
            return TOO_ROUGH
        return "" if self._choose(self._usual, self.calls + trials) else IN_GROUPS

    def _choose(self, block: Roughness, calls: int) -> Choice | None:
        idle_rows = (calls - 1) * self.settings.idle_rows
        return choose(block, self.settings.ceiling, self.order.length, self.order.sparse_pairs, idle_rows)

    def _is_whole(self, q: Tensor, k: Tensor) -> bool:
        return q.shape == k.shape and len(q) == 1 and q.shape[1] <= self.heads

    def _may_move(self, args: BlockArgs) -> bool:
        given = {name for name, value in args.items() if value is not None}
        usual = "rope_freqs" in given and given <= BLOCK_ARGUMENTS
        return self.may_move and usual and not self._obstacle(len(args["img"]))

    def _plan(self, name: str) -> tuple[Choice | None, tuple[str, ...]]:
        """How the block is computed in this step, and the forms that it tries for the next."""
        known = self.roughness_of(name)
        choice = self._choose(known, self.calls) if self.age > 0 else None
        if not self.steps_left:
            return choice, ()
        if name not in self.known:
            return choice, self.settings.forms
        again = not choice and known and self.age in tuning.TRIED_AGAIN_AT
        return choice, (min(known, key=known.__getitem__),) if again else ()
