"""Opening a hotkey's file, which may be encrypted, or made by a later SDK than ours."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bittensor import sp_core
from bittensor.keyfiles import Keyfile, resolve_key_password
from bittensor.sp_core import KeyfileError, Keypair, WrongPasswordError

from neurons.common.errors import UserError

SCHEMES = (sp_core.CRYPTO_ED25519, sp_core.CRYPTO_SR25519)  # Other nodes can verify only these signatures.


def read(file: Keyfile, btcli: Callable[[str], str]) -> Keypair:
    """Raises UserError. `btcli` completes a wallet command, so that the remedy can be pasted."""
    try:
        data = Path(file.path).read_bytes()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(
            f"there is no hotkey at {file.path}; check --wallet, --wallet-hotkey and --wallet-path, "
            f"or make one: {btcli('wallet new-hotkey')}"
        ) from error
    except OSError as error:
        raise UserError(f"cannot read the hotkey at {file.path}; check its permissions") from error
    if sp_core.keyfile_data_is_encrypted(data):
        data = _decrypt(file, data)
    with suppress(ValueError, LookupError, TypeError):
        scheme = json.loads(data)["cryptoType"]
        if isinstance(scheme, int) and scheme not in SCHEMES:
            raise UserError(
                f"the hotkey at {file.path} has key scheme {scheme}, which is newer than this release; other "
                "nodes verify only sr25519 and ed25519, so make and register a hotkey of one of those: "
                f"{btcli('wallet new-hotkey --crypto-type sr25519')}"
            )
    try:
        return sp_core.deserialize_keypair_from_keyfile_data(data)
    except (KeyfileError, ValueError):
        # The SDK's error is dropped, since it might quote the secret in the file.
        raise UserError(
            f"cannot open the hotkey at {file.path}; restore it: {btcli('wallet regen-hotkey')}"
        ) from None


def _decrypt(file: Keyfile, data: bytes) -> bytes:
    # This is the SDK's variable, without the characters that a shell refuses in a name.
    variable = re.sub("[^A-Z0-9_]", "_", file.env_var_name())
    passwords = _passwords(file, variable)
    for password in passwords:
        with suppress(KeyfileError, WrongPasswordError, ValueError):
            return bytes(sp_core.decrypt_keyfile_data(data, password))
    fault = "that password does not open it; give the right one" if passwords else "give its password"
    raise UserError(f"the hotkey at {file.path} is encrypted, and {fault}, as it is typed, in {variable}")


def _passwords(file: Keyfile, variable: str) -> list[str]:
    """The variable may hold the password itself, or the SDK's encoding of it. If it is not set, we ask."""
    found = [os.environ.get(variable)]
    with suppress(KeyfileError):
        found.append(sp_core.get_password_from_environment(file.env_var_name()))
    if not any(found):
        with suppress(EOFError, ValueError):  # There is no terminal.
            found.append(resolve_key_password(prompt=f"Password of the hotkey at {file.path}: "))
    return [password for password in found if password]
