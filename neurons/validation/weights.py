"""From the weights recorded in each window to weights on chain."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

from loguru import logger

from gauntlet.evidence import Identity
from neurons import protocol
from neurons.chain import Chain, MayNotSetWeights, Metagraph, Neuron
from neurons.common.events import log_event
from neurons.protocol.records import Record

MAX_TEMPO_BLOCKS = 50_400
LEAST_HELD = 32  # records; as many as a restart brings back, or it would change the mean
Pay = tuple[Mapping[Identity, float], float]  # one window's shares, and what it burned
BURNED: Pay = {}, 1.0


class WeightSetter:
    """The chain pays an epoch by the last weights that it got. Were those one window's, a miner could work
    in that window alone; so they are the mean over an epoch's worth of records.
    """

    def __init__(self, chain: Chain, hotkey: str, window_blocks: int) -> None:
        self.chain, self.hotkey, self.window_blocks = chain, hotkey, window_blocks
        longest = math.ceil(MAX_TEMPO_BLOCKS / window_blocks)
        self._recent: deque[Pay] = deque(maxlen=longest)
        self._sent_at: float = -math.inf  # the metagraph shows a write only once it is final
        self._refused: tuple[bool, int] | None = None  # our permit and stake, when they were not enough
        self._refused_at = 0

    def note(self, record: Record) -> None:
        identities = {entry.hotkey: entry.identity for entry in record.evidence.entries}
        self._recent.append(({identities[hotkey]: w for hotkey, w in record.weights.items()}, record.burned))

    @property
    def held(self) -> int:
        """How many records it still draws on."""
        return len(self._recent)

    def _by_uid(self, graph: Metagraph, idle: int) -> dict[int, float]:
        epoch = math.ceil(graph.tempo_blocks / self.window_blocks)
        recent = [*self._recent, *[BURNED] * min(idle, epoch)][-epoch:]
        uids = {(n.hotkey, n.registered_at): n.uid for n in graph.neurons.values()}
        weights: dict[int, float] = defaultdict(float)
        for shares, burned in recent:
            for identity, share in shares.items():
                if identity in uids:  # else its uid may be someone else's by now
                    weights[uids[identity]] += share / len(recent)
            if burned and graph.owner_hotkey in graph.neurons:
                weights[graph.neurons[graph.owner_hotkey].uid] += burned / len(recent)
        return dict(weights)

    def send(self, idle: int = 0) -> None:
        """Set weights, unless the chain would refuse them for its rate limit, or for our permit or stake.

        `idle` windows have passed since the schedule ended. Nobody worked in them, so their pay is burned.
        """
        graph, head = self.chain.metagraph(self.chain.finalized()), self.chain.head()
        # Twice what is needed now, since an amendment may shorten the windows.
        while len(self._recent) > max(2 * math.ceil(graph.tempo_blocks / self.window_blocks), LEAST_HELD):
            self._recent.popleft()
        me = graph.neurons.get(self.hotkey)
        if me is None or head - max(me.weights_set_at, self._sent_at) < graph.weights_interval_blocks:
            return
        if self._refused == (me.permit, me.stake) and head - self._refused_at < graph.tempo_blocks:
            return
        # If the owner has no uid to burn to, the last weights are still valid ones.
        if weights := self._by_uid(graph, idle) or self._by_uid(graph, 0):
            self._set(weights, me, head)
        elif self._recent:
            logger.warning(
                "Nobody has earned pay, and the owner has no uid to burn it to; no weights were set"
            )

    def _set(self, weights: dict[int, float], me: Neuron, head: int) -> None:
        try:
            self.chain.set_weights(weights, protocol.VERSION)
        except MayNotSetWeights as error:
            self._refused, self._refused_at = (me.permit, me.stake), head
            logger.warning(
                "We set no weights until this hotkey has a permit and enough stake; scoring and voting go "
                "on, and `gauntlet doctor --role validator` has the remedy: {!a}",
                str(error),
            )
        else:
            self._sent_at = self.chain.head() + 1
            log_event("weights", f"Set weights on {len(weights)} uids", weights_block=self._sent_at)
