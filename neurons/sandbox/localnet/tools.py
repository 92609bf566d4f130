"""What a local network needs besides Python packages: MinIO, and the chain's runtime metadata."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from neurons.common.errors import UserError
from neurons.common.files import replacing, write_whole

SDK_VERSION = "11.3.0"
SDIST_SHA256 = "8ce05029a712866048c6cf3e3d5df1592ac896175f5b4227f63044b7e7b7edb3"
METADATA_MEMBER = f"bittensor-{SDK_VERSION}/tests/fixtures/golden.json"
CONDA_CLIENTS = ("micromamba", "mamba", "conda")
FETCH_TIMEOUT_S = 900
REMEDY = "Run `make localnet` or `gauntlet localnet --install`"


def minio_binary() -> Path:
    if named := os.environ.get("GAUNTLET_MINIO"):
        if not (found := shutil.which(Path(named).expanduser())):
            raise UserError(f"GAUNTLET_MINIO is {named}, which is not a program. Unset it. {REMEDY}.")
    elif not (found := shutil.which(_home() / "minio") or shutil.which("minio")):
        raise UserError(f"MinIO is not installed. {REMEDY}, or set GAUNTLET_MINIO to its binary.")
    return Path(found).absolute()


def metadata_file() -> Path:
    if named := os.environ.get("GAUNTLET_METADATA"):
        if not (path := Path(named).expanduser()).is_file():
            raise UserError(f"GAUNTLET_METADATA is {named}, which is not a file. Unset it. {REMEDY}.")
    elif not (path := _home() / "golden.json").is_file():
        raise UserError(f"The chain's runtime metadata is not installed. {REMEDY}.")
    return path.absolute()


def install() -> None:
    """Fetch whichever is missing. If one is unavailable, the other is still installed."""
    faults = []
    for variable, find, fetch in (
        ("GAUNTLET_MINIO", minio_binary, _fetch_minio),
        ("GAUNTLET_METADATA", metadata_file, _fetch_metadata),
    ):
        try:
            try:
                find()
            except UserError:
                if os.environ.get(variable):  # It would hide whatever we installed.
                    raise
                with tempfile.TemporaryDirectory() as scratch:
                    fetch(Path(scratch))
        except UserError as error:
            faults.append(str(error))
        except OSError as error:
            faults.append(f"Cannot install into {_home()}: {error}. Set {variable} to a copy elsewhere.")
    if faults:
        raise UserError("\n".join(faults))


def _home() -> Path:
    return Path(sys.prefix) / "localnet"


def _fetch_minio(scratch: Path) -> None:
    if not (client := next(filter(None, map(shutil.which, CONDA_CLIENTS)), None)):
        raise UserError(
            "MinIO comes from conda-forge, and none of micromamba, mamba and conda is on PATH. "
            "Install one of them, or set GAUNTLET_MINIO to a MinIO binary."
        )
    prefix = scratch / "env"
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run("MinIO", [client, "create", "--yes", "--quiet", "--prefix", str(prefix), *channel, "minio-server"])
    # It is one Go binary, which needs nothing else from its environment.
    with replacing(_home() / "minio") as draft:
        shutil.copy(prefix / "bin" / "minio", draft)


def _fetch_metadata(scratch: Path) -> None:
    # pip runs an archive's build code to learn its name. Given the hash, it checks that first.
    wanted = scratch / "requirements.txt"
    wanted.write_text(f"bittensor=={SDK_VERSION} --hash=sha256:{SDIST_SHA256}\n", "ascii")
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "download", "--quiet", "--no-deps"]
    _run("the runtime metadata", [*pip, "--no-binary", "bittensor", "-d", str(scratch), "-r", str(wanted)])
    archive = scratch / f"bittensor-{SDK_VERSION}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SDIST_SHA256:
        raise UserError(f"{archive.name} does not have the expected sha256. Check which index pip uses.")
    with tarfile.open(archive) as tar:
        member = tar.extractfile(METADATA_MEMBER)
        assert member is not None  # The archive has the expected hash.
        write_whole(_home() / "golden.json", member.read())


def _run(what: str, argv: list[str]) -> None:
    print(f"Fetching {what}.", file=sys.stderr)
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=FETCH_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"Fetching {what} timed out. Check the network, and try again.") from None
    if done.returncode:
        said = " ".join((done.stderr.strip() or done.stdout).split())[-400:]
        raise UserError(f"Cannot fetch {what}. Check the network, and try again. The installer said: {said}")


def main() -> int:
    try:
        install()
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
