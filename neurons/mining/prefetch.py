"""Downloading the likely gather set while the validators are still choosing it."""

import sparseloco
from gauntlet import selection
from neurons.chain import Chain
from neurons.consensus.peers import PeerClient, Update
from neurons.protocol.commitments import Commitment, Kind
from neurons.protocol.windows import Window
from neurons.storage.fetch import NotFound


def likely_updates(peer_client: PeerClient, chain: Chain, window: Window) -> list[Update]:
    """Those of the top G by incentive, from their miners' buckets. The rest will come from the mirrors."""
    run = peer_client.run
    neurons = chain.metagraph(window.open).neurons
    commitments = run.commitments(chain, window.commit).of(Kind.UPDATE, window.number)
    incentives = {hotkey: neurons[hotkey].incentive for hotkey in commitments if hotkey in neurons}
    top_g = selection.by_incentive(incentives, chain.block_hash(window.reveal))[: run.manifest.outer.gathered]

    def download(commitment: Commitment) -> Update | None:
        try:
            return peer_client.update(
                [(commitment.address, run.paths.upload(window.number))], commitment.digest
            )
        except (NotFound, sparseloco.PayloadError):
            return None

    updates = peer_client.store.map(download, [commitments[hotkey] for hotkey in top_g])
    return [update for update in updates if update]
