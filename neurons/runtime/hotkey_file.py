"""Opening a hotkey's file, which may be encrypted, or made by a later SDK than ours."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from bittensor import sp_core
from bittensor.keyfiles import Keyfile, resolve_key_password
from bittensor.sp_core import KeyfileError, Keypair, WrongPasswordError

from neurons.common.errors import UserError

SCHEMES = (sp_core.CRYPTO_ED25519, sp_core.CRYPTO_SR25519)  # whose signatures other nodes can verify


class Damaged(Exception):
    """The file holds no key. It has no text, since the SDK's might quote the file."""


class NewerScheme(Exception):
    """Its argument is the scheme's number."""


def read(file: Keyfile) -> Keypair:
    """Raises OSError, Damaged, NewerScheme, or UserError for a missing or wrong password."""
    data = Path(file.path).read_bytes()
    if sp_core.keyfile_data_is_encrypted(data):
        data = _decrypt(file, data)
    with suppress(ValueError, LookupError, TypeError):
        if isinstance(scheme := json.loads(data)["cryptoType"], int) and scheme not in SCHEMES:
            raise NewerScheme(scheme)
    try:
        return sp_core.deserialize_keypair_from_keyfile_data(data)
    except (KeyfileError, ValueError):
        raise Damaged from None


def password_variable(file: Keyfile) -> str:
    """The SDK's name for it, without the characters that a shell refuses in a name."""
    return re.sub("[^A-Z0-9_]", "_", file.env_var_name())


def _decrypt(file: Keyfile, data: bytes) -> bytes:
    variable, passwords = password_variable(file), _passwords(file)
    for password in passwords:
        with suppress(KeyfileError, WrongPasswordError, ValueError):
            return bytes(sp_core.decrypt_keyfile_data(data, password))
    fault = "that password does not open it; give the right one" if passwords else "give its password"
    raise UserError(f"the hotkey at {file.path} is encrypted, and {fault}, as it is typed, in {variable}")


def _passwords(file: Keyfile) -> list[str]:
    """The variable may hold the password itself, or the SDK's encoding of it. With neither, we ask."""
    found = [os.environ.get(password_variable(file))]
    with suppress(KeyfileError):
        found.append(sp_core.get_password_from_environment(file.env_var_name()))
    if not any(found):
        with suppress(EOFError, ValueError):  # there is no terminal
            found.append(resolve_key_password(prompt=f"Password of the hotkey at {file.path}: "))
    return [password for password in found if password]
