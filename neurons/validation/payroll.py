"""From the weights recorded in each window to weights on chain."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

from loguru import logger

from gauntlet.evidence import Identity
from neurons import protocol
from neurons.chain import Chain, Metagraph
from neurons.protocol.records import Record

MAX_TEMPO_BLOCKS = 50_400


class Payroll:
    """The chain pays an epoch by the last weights that it got. Were those one window's, a miner could work
    in that window alone; so they are the mean over an epoch's worth of records.
    """

    def __init__(self, chain: Chain, hotkey: str, window_blocks: int) -> None:
        self.chain, self.hotkey, self.window_blocks = chain, hotkey, window_blocks
        longest = math.ceil(MAX_TEMPO_BLOCKS / window_blocks)
        self._recent: deque[tuple[Mapping[Identity, float], float]] = deque(maxlen=longest)
        self._sent_at: float = -math.inf  # the metagraph shows a write only once it is final

    def note(self, record: Record) -> None:
        identities = {entry.hotkey: entry.identity for entry in record.evidence.entries}
        self._recent.append(({identities[hotkey]: w for hotkey, w in record.weights.items()}, record.burned))

    def _by_uid(self, graph: Metagraph) -> dict[int, float]:
        uids = {(n.hotkey, n.registered_at): n.uid for n in graph.neurons.values()}
        weights: dict[int, float] = defaultdict(float)
        for shares, burned in self._recent:
            for identity, share in shares.items():
                if identity in uids:  # else its uid may be someone else's by now
                    weights[uids[identity]] += share / len(self._recent)
            if burned and graph.owner_hotkey in graph.neurons:
                weights[graph.neurons[graph.owner_hotkey].uid] += burned / len(self._recent)
        return dict(weights)

    def send(self) -> None:
        """Set weights, unless the chain's rate limit would refuse them."""
        graph, head = self.chain.metagraph(self.chain.finalized()), self.chain.head()
        while len(self._recent) > math.ceil(graph.tempo_blocks / self.window_blocks):
            self._recent.popleft()
        me = graph.neurons.get(self.hotkey)
        if me is None or head - max(me.weights_set_at, self._sent_at) < graph.weights_interval_blocks:
            return
        if weights := self._by_uid(graph):
            self.chain.set_weights(weights, protocol.VERSION)
            self._sent_at = self.chain.head() + 1
            logger.info("Set weights on {} uids", len(weights))
        elif self._recent:
            logger.warning(
                "Nobody has earned pay, and the owner has no uid to burn it to; no weights were set"
            )
