"""Cluster launch control: the grid has a cluster for each piece of work, and those that run take over the rest."""

from collections.abc import Iterator

from ..enums.nvvm import ClusterLaunchControlQueryType as Query
from ..enums.nvvm import SharedSpace
from .barriers import Ring, RingWriter
from .cta import Cta
from .packing import load_shared
from .statements import Expr, Piece, assign, branches, cast, nvvm, repeat_while, variable, when
from .tma import publish_shared

_RESPONSE_BYTES = 16
_RESPONSES = 4  # so that the loads can be some tiles ahead of the epilogue


class WorkQueue(Piece):
    """Tells `readers` threads or warps, counted over the whole cluster, which clusters it has taken over."""

    def __init__(self, cta: Cta, readers: int) -> None:
        self._cta, self._responses = cta, cta.allocate(_RESPONSES * _RESPONSE_BYTES, _RESPONSE_BYTES)
        self._ring = Ring(cta, _RESPONSES, readers=readers)

    def indices(self, *, whole_warp: bool, asks: bool = False) -> Iterator[Expr]:
        """A loop over this cluster's index and those taken over. One reader of each CTA `asks`: a single thread."""
        cta, reader, writer = self._cta, self._ring.reader(), self._ring.writer() if asks else None
        index = variable(cta.index // cta.cluster, "work")
        with repeat_while(index >= 0):
            if writer:
                with when(cta.rank == 0):
                    self._ask(writer)  # only after a success, since asking after a refusal is undefined
            yield index
            reader.wait()
            response = load_shared(self._responses + reader.stage * _RESPONSE_BYTES, 2, "uint64")
            for taken in branches(nvvm.cluster_launch_query(response, query=Query.IS_CANCELED)):
                first = nvvm.cluster_launch_query(response, query=Query.GET_FIRST_CTA_ID_X)
                assign(index, first // cta.cluster if taken else -1)
            publish_shared()  # the next response overwrites this one through the async proxy
            if whole_warp:
                nvvm.warp_sync()
            with when(not whole_warp or cta.lane == 0):
                self._ring.empty.arrive(reader.stage, 0 if cta.cluster > 1 else None)
            reader.advance()

    def _ask(self, writer: RingWriter) -> None:
        barrier = writer.acquire(_RESPONSE_BYTES)
        for rank in range(1, self._cta.cluster):
            nvvm.mbarrier_arrive_expect_tx(nvvm.mapa(barrier, rank), _RESPONSE_BYTES, space=SharedSpace.shared_cluster)
        response = self._responses + cast(writer.stage * _RESPONSE_BYTES, "uint32")
        nvvm.cluster_launch_try_cancel(response, barrier, multicast=self._cta.cluster > 1)
        writer.advance()
