import json

from neurons import cli
from neurons.protocol import paths
from neurons.protocol.documents import read_signed, sign
from neurons.protocol.records import Record, Tip
from neurons.records.verifier import RecordVerifier

LAST = 4


class Run:
    def __init__(self, net, buckets=None):
        self.net, self.buckets = net, buckets or net.buckets
        self.folder = self.of("v")

    def of(self, name):
        return self.buckets / name / "runs" / self.net.run.paths.run

    def mirror(self, window, name):
        return self.folder / "mirror" / f"{window:08d}" / f"{self.net.hotkey(name)}.upload"

    def forge(self, window, lie):
        """As a validator that lies from the start would: the weights, links and tip all fit the lie."""
        key, verifier = self.net.key("v"), RecordVerifier(self.net.run.signed, self.net.hotkey("v"))
        verifier.manifests = self.net.run.manifests
        for path in sorted((self.folder / paths.RECORDS).iterdir()):
            record = read_signed(Record, path.read_bytes()).doc
            record = lie(record) if record.window == window else record
            payout = verifier.settle(record.evidence, record.proposed.revision)
            record = changed(record, previous=verifier.link, weights=payout.weights, burned=payout.burned)
            path.write_bytes(sign(record, key).data)
            verifier.enter(record.window, path.read_bytes())
        tip = read_signed(Tip, (self.folder / paths.TIP).read_bytes()).doc
        (self.folder / paths.TIP).write_bytes(sign(changed(tip, last=verifier.link), key).data)


def changed(model, /, **changes):
    return model.model_copy(update=changes)


class Command:
    """A command in this process, which has torch loaded already."""

    def __init__(self, capsys, monkeypatch, name="replay"):
        self.capsys, self.monkeypatch, self.name = capsys, monkeypatch, name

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
