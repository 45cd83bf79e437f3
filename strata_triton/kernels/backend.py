"""The operations that models are built from, and the choice of who runs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch

from .. import device as devices
from ..support import installation, ipex, settings
from ..support.errors import DeviceError, reason_for
from ..support.ggml_types import GgmlType
from .activation import GATED_SHARED_EXPERT, Glu
from .clipped_heads import ClippedHeads, Projections
from .expert_shape import Arriving, CopyList, ExpertPass, Part
from .heads import HeadNorms, KeyValueCache, RelativeBias, RopeTable
from .hybrids import Connection, Convolution, DeltaRule, DraftUpdates, HyperState, Indexer, Joining, Selection
from .matrices import Bytes, Matrices
from .paths import PathRules
from .router import PLAIN_ROUTER, Router
from .sampling import Chain
from .sandwich import Sandwich
from .scaled import Branch, CastRows, Results
from .sequences import Sequences
from .slot_table import LayerSlots, Serving, SlotTable
from .state_mix import Mix, Slots, States


class Kernels(Protocol):
    """What `gpu` and `cpu` both offer. Activations are float32, and nothing is checked. They are contiguous,
    except that a projection may be handed on as a range of its columns.

    `exact` keeps a matmul's inputs in float32 too. `chunk` is given where the tokens are part of a prefill chunk of
    that length: they then take the whole chunk's tiles, and so get the same bits. A `chunk` of 1 asks for the decode
    kernels, whatever the number of rows.
    """

    def store(self, parts: Sequence[Bytes], kind: GgmlType, columns: int, device: torch.device) -> list[Matrices]: ...

    def dequantize_rows(self, weights: Matrices, wanted: torch.Tensor) -> torch.Tensor: ...

    def expand(self, raw: torch.Tensor, kind: GgmlType, columns: int) -> torch.Tensor: ...

    def linear(self, x: torch.Tensor, parts: Sequence[Matrices], exact: bool, chunk: int = 0) -> torch.Tensor: ...

    def linear_each(
        self, inputs: Sequence[torch.Tensor], stacks: Sequence[Sequence[Matrices]], exact: bool, chunk: int = 0
    ) -> list[torch.Tensor]: ...

    def dense_ffn(
        self, x: torch.Tensor, gate_and_up: Sequence[Matrices], down: Matrices, glu: Glu, exact: bool, chunk: int = 0
    ) -> torch.Tensor: ...

    def expert_ffn(
        self,
        x: torch.Tensor,
        gate: Matrices,
        up: Matrices,
        down: Matrices,
        ids: torch.Tensor,
        routing_weights: torch.Tensor,
        exact: bool,
        rules: PathRules,
    ) -> torch.Tensor: ...

    def cast_for_peers(self, x: torch.Tensor, exact: bool) -> CastRows:
        """Cast `x` as a prefill chunk's experts would, but keep the columns in their order."""

    def reorder_for(self, x: CastRows, gate: Matrices, up: Matrices, routes: int, rules: PathRules) -> CastRows:
        """Give those rows the order in which these experts read them in a chunk of so many routes, and so its bits."""

    def expert_rows(
        self,
        x: torch.Tensor | CastRows,
        passes: Iterable[ExpertPass],
        ids: torch.Tensor,
        exact: bool,
        rules: PathRules,
        chunk: int,
        arriving: Arriving | None = None,
    ) -> Results:
        """Return the rows that `expert_ffn` sums for these tokens in a chunk of `chunk`, bit for bit.

        A pass's work is queued before the next is asked for. A route that no pass has is left unwritten; in a decode
        step it gets zeros, and so does an id of -1. No matrix that is `arriving` is read before it has been waited for.
        """

    def combine(
        self, results: Results, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int
    ) -> torch.Tensor: ...

    def admit(self, ids: torch.Tensor, slot_table: SlotTable, place: LayerSlots, serving: Serving) -> None:
        """Look the experts up in the cache, and give each miss a slot or leave it to the CPU. Ids of -1 are skipped."""

    def publish(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        routing_weights: torch.Tensor,
        slot_table: SlotTable,
        layer: int,
        mailbox: torch.Tensor,
    ) -> None: ...

    def collect(self, routed: torch.Tensor, sums: torch.Tensor) -> None: ...

    def fetch_scratch(
        self, part: Part, device: torch.device, from_host: bool, background: bool = False
    ) -> torch.Tensor | None: ...

    def fetch(
        self,
        copy_list: CopyList,
        part: Part,
        from_host: bool,
        background: bool = False,
        scratch: torch.Tensor | None = None,
    ) -> None:
        """Copy one matrix of each listed expert into its slot.

        In the `background` it leaves most of the card to other work. Given its `scratch`, it allocates nothing.
        """

    def write_back(self, copy_list: CopyList, part: Part, to_host: bool) -> None:
        """Undo `fetch`: copy one matrix of each listed slot, a source, to its raw form, a target.

        If the targets are pinned memory, it leaves most of the card to other work. It allocates scratch memory.
        """

    def copy_experts(self, copy_list: CopyList, size: int, from_host: bool) -> None: ...

    def experts_wait_for_host(
        self, gate: Matrices, up: Matrices, down: Matrices, routes: int, exact: bool, rules: PathRules
    ) -> bool: ...

    def choose_experts(
        self, logits: torch.Tensor, top_k: int, router: Router = PLAIN_ROUTER
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def route_with_shared(
        self,
        projected: torch.Tensor,
        experts: int,
        top_k: int,
        inner: int,
        exact: bool,
        chunk: int = 0,
        router: Router = PLAIN_ROUTER,
        glu: Glu = GATED_SHARED_EXPERT,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | CastRows]:
        """Return what `choose_experts` does for the last columns, and the input of the shared expert's down matmul.

        The first columns are that expert's gate | up | the logit of its weight, if it has one.
        """

    def add_norm(
        self, residual: torch.Tensor, branch: Branch, scale: float, weight: torch.Tensor, epsilon: float
    ) -> torch.Tensor: ...

    def sandwich_norm(
        self, residual: torch.Tensor, branch: Branch, beside: torch.Tensor | None, norms: Sandwich
    ) -> list[torch.Tensor]: ...

    def scale_and_bias(self, x: torch.Tensor, factors: torch.Tensor | None, cap: float) -> None: ...

    def norm_ranges(
        self, x: torch.Tensor, weight: torch.Tensor, first: int, epsilon: float, out: torch.Tensor | None
    ) -> None: ...

    def head_matmul(
        self, x: torch.Tensor, weights: Matrices, out: torch.Tensor, exact: bool, chunk: int = 0
    ) -> None: ...

    def rotate_and_cache_latent(
        self,
        projected: torch.Tensor,
        latents: torch.Tensor,
        rope_table: RopeTable,
        cache: KeyValueCache,
        sequences: Sequences,
        queries: torch.Tensor,
    ) -> None: ...

    def copy_window(self, cache: KeyValueCache, sequences: Sequences, longer: torch.Tensor, is_back: bool) -> None: ...

    def rotate_and_cache(
        self,
        projected: torch.Tensor,
        norms: HeadNorms | None,
        rope_table: RopeTable,
        cache: KeyValueCache,
        sequences: Sequences,
        gated: bool = False,
        keys_as_values: bool = False,
    ) -> torch.Tensor: ...

    def attend(
        self,
        queries: torch.Tensor,
        cache: KeyValueCache,
        sequences: Sequences,
        scale: float,
        gates: torch.Tensor | None = None,
        selection: Selection | None = None,
        sinks: torch.Tensor | None = None,
        relative: RelativeBias | None = None,
    ) -> torch.Tensor: ...

    def index_tokens(
        self, projected: torch.Tensor, indexer: Indexer, rope_table: RopeTable, sequences: Sequences
    ) -> torch.Tensor: ...

    def choose_blocks(
        self, queries: torch.Tensor, indexer: Indexer, sequences: Sequences, skipped: int, end: int
    ) -> Selection: ...

    def convolve(self, x: torch.Tensor, convolution: Convolution, sequences: Sequences) -> torch.Tensor: ...

    def delta_rule(self, projected: torch.Tensor, rule: DeltaRule, sequences: Sequences, exact: bool) -> torch.Tensor:
        """A step's drafts leave their sequence's state as it is, until `accept_drafts`."""

    def accept_drafts(self, state: torch.Tensor, drafted: DraftUpdates, row: int, count: int) -> None:
        """Move a sequence's float32 `state` on over the first drafts after its `row` of the last step."""

    def join_states(
        self, embedded: torch.Tensor, states: torch.Tensor | None, joining: Joining, sequences: Sequences
    ) -> torch.Tensor: ...

    def add_shared_expert(
        self, routed: Branch, hidden: torch.Tensor | CastRows, down: Matrices, exact: bool, chunk: int = 0
    ) -> torch.Tensor: ...

    def hyper_connection(
        self, streams: HyperState, branch: torch.Tensor, connection: Connection, exact: bool, chunk: int = 0
    ) -> tuple[HyperState, torch.Tensor]: ...

    def gate_ngrams(
        self,
        streams: HyperState,
        branch: torch.Tensor,
        projected: torch.Tensor,
        norms: torch.Tensor,
        epsilon: float,
        chunk: int = 0,
    ) -> torch.Tensor: ...

    def convolve_branch(self, x: torch.Tensor, convolution: Convolution, sequences: Sequences) -> torch.Tensor: ...

    def mix_states(
        self,
        states: States,
        branch: Branch,
        convolution: Convolution | None,
        mix: Mix,
        slots: Slots,
        sequences: Sequences,
        chunk: int = 0,
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the open state with the branch added, and the next branch's inputs.

        Only a decode step may have a convolution. A chunk's branch goes through `convolve_branch` first.
        """

    def clip_and_cache(
        self,
        projected: Projections,
        heads: ClippedHeads,
        cache: KeyValueCache,
        sequences: Sequences,
        history: Sequences,
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def sample(
        self,
        logits: torch.Tensor,
        settings: torch.Tensor,
        masks: torch.Tensor,
        out: torch.Tensor,
        pages: torch.Tensor | None = None,
    ) -> None:
        """Draw a token from each row into `out`. `sampling.py` has the tables' layouts."""

    def advance_chain(self, drawn: torch.Tensor, runs: torch.Tensor, chain: Chain) -> None:
        """Make the token that follows each sequence's accepted drafts the draft head's next input."""


def runs_triton(device: torch.device) -> bool:
    """Return whether `device` runs the Triton kernels, whose weights are in strips and not in the file's layout."""
    return device.type != "cpu" or settings.current().interpret


def kernels_for(device: torch.device) -> Kernels:
    """Return the device's backend, imported on demand: a CPU installation has no Triton, and a GPU needs no numba."""
    if not runs_triton(device):
        from . import cpu

        return cpu
    if device.type != "cpu" and settings.current().interpret:  # it would follow device addresses on the host
        raise DeviceError(f"TRITON_INTERPRET=1 works on the CPU only, not on {device}; unset it, or use device 'cpu'")
    if device.type != "cuda":
        ipex.activate()
    try:
        from . import gpu
    except (ImportError, AttributeError, OSError, RuntimeError) as error:  # it is absent, or a mix of two wheels
        advice = installation.how_to_get_triton(devices.torch_build())
        if device.type == "xpu":  # where that would do harm
            advice = installation.advice(installation.toolchain_faults()) or "reinstall the XPU build of torch"
        raise DeviceError(f"Triton cannot be imported ({reason_for(error)}); {advice}") from error
    devices.check_age(device)
    return gpu
