"""Deleting the objects of old windows."""

from neurons.storage import Store


def delete_windows(store: Store, folder: str, windows: range) -> None:
    """Delete each object in the folder whose name starts with one of these windows' numbers."""
    if windows:
        names = {key: key.removeprefix(folder)[:8] for key in store.sizes(folder)}
        store.delete([key for key, name in names.items() if name.isdecimal() and int(name) in windows])
