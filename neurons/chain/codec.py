"""Encodings that the SDK keeps private. They are imported here, so only this package depends on where."""

from bittensor._transport.codec import RuntimeCodec, strip_option_opaque_metadata

__all__ = ["RuntimeCodec", "strip_option_opaque_metadata"]
