import json

from gauntlet.payout import settle
from neurons import cli
from neurons.protocol import paths
from neurons.protocol.documents import read_signed, sign
from neurons.protocol.records import Link, Record, Tip

LAST = 4


class Run:
    def __init__(self, net, buckets=None):
        self.net = net
        self.buckets = buckets or net.buckets
        self.folder = self.of("v")

    def of(self, name):
        return self.buckets / name / "runs" / self.net.run.paths.run

    def mirror(self, window, name):
        return self.folder / "mirror" / f"{window:08d}" / f"{self.net.hotkey(name)}.upload"

    def forge(self, window, lie):
        """Sign the records as a validator that tells this lie would: the weights, links and tip fit it."""
        key = self.net.key("v")
        standings = {}
        link = None
        for path in sorted((self.folder / paths.RECORDS).iterdir()):
            record = read_signed(Record, path.read_bytes()).doc
            if record.window == window:
                record = lie(record)
            manifest = self.net.run.manifests.revisions[record.proposed.revision]
            payout = settle(manifest.policy, standings, record.evidence, manifest.burn)
            signed = sign(changed(record, previous=link, weights=payout.weights, burned=payout.burned), key)
            path.write_bytes(signed.data)
            standings = payout.standings
            link = Link(window=record.window, digest=signed.digest)
        tip = read_signed(Tip, (self.folder / paths.TIP).read_bytes()).doc
        (self.folder / paths.TIP).write_bytes(sign(changed(tip, last=link), key).data)


def changed(model, /, **changes):
    return model.model_copy(update=changes)


class Command:
    """A command in this process, which has torch loaded already."""

    def __init__(self, capsys, monkeypatch, name="replay"):
        self.capsys = capsys
        self.monkeypatch = monkeypatch
        self.name = name

    def __call__(self, *args, code=0):
        """All that it prints."""
        return "".join(self._run(args, code))

    def json(self, *args, code=0):
        return json.loads(self._run([*args, "--json"], code).out)

    def _run(self, args, code):
        self.capsys.readouterr()
        self.monkeypatch.setattr("sys.argv", ["gauntlet", self.name, *map(str, args)])
        try:
            cli.main()
        except SystemExit as exit:
            status = exit.code
        printed = self.capsys.readouterr()
        assert status == code, printed
        return printed


def shares(result, key="pay_share"):
    return {miner["hotkey"]: miner[key] for miner in result["miners"]}
