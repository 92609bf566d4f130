"""Signing each final step as a voter, and collecting the other voters' signatures on it."""

from neurons.consensus.history import HistoryReader
from neurons.protocol.certificates import Certificate, Certificates, Result
from neurons.protocol.documents import Signer, signature_of


class Certifier:
    """It stores only results that this validator has reached itself, so its bucket proves no other."""

    def __init__(self, history: HistoryReader, key: Signer) -> None:
        self.history = history
        self.key = key
        self._published: tuple[Certificate, ...] | None = None

    def certify(self, result: Result) -> None:
        """Raises an Outage if our bucket cannot be written."""
        manifests, hotkey = self.history.run.manifests, self.key.ss58_address
        held = self._held()
        signatures = next((dict(each.signatures) for each in held if each.result == result), {})
        if hotkey in result.voters(manifests) and hotkey not in signatures:
            signatures[hotkey] = signature_of(result.digest, self.key)
        earlier = [each for each in held if each.result != result]
        held = [Certificate(result=result, signatures=signatures), *earlier]
        if not held[0].is_complete(manifests):
            held = self._with_others_signatures(held)
        complete = [each for each in held if each.is_complete(manifests)]
        self._publish((held[0],) if held[0] in complete else (held[0], *complete[:1]))

    def collect(self) -> None:
        """Look again for the signatures of voters that applied the step later than we did."""
        if self._published:
            self.certify(self._published[0].result)

    def awaited(self) -> tuple[str, ...]:
        """The voters that have not signed our last result, unless its step has a certificate all the same."""
        if not self._published:
            return ()
        manifests, last = self.history.run.manifests, self._published[0]
        if any(
            each.result.final == last.result.final and each.is_complete(manifests) for each in self._published
        ):
            return ()
        return tuple(hotkey for hotkey in last.result.voters(manifests) if hotkey not in last.signatures)

    def _held(self) -> list[Certificate]:
        if self._published is None:
            return self.history.certificates(self.history.own_addresses)
        return list(self._published)

    def _with_others_signatures(self, held: list[Certificate]) -> list[Certificate]:
        others = {certificate.result: certificate.signatures for certificate in self.history.certificates()}
        return [
            Certificate(result=each.result, signatures=others.get(each.result, {}) | each.signatures)
            for each in held
        ]

    def _publish(self, certificates: tuple[Certificate, ...]) -> None:
        if certificates == self._published:
            return
        run, store = self.history.run, self.history.store
        for each in certificates:
            if each.is_complete(run.manifests) and each not in (self._published or ()):
                kept = Certificates(certificates=(each,))
                store.write(run.paths.certificate(each.result.final.step), kept.encode())
        store.write(run.paths.latest_certificates, Certificates(certificates=certificates).encode())
        self._published = certificates
