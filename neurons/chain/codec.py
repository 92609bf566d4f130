"""Encodings that the SDK keeps private. They are imported here, so only this package depends on where."""

from bittensor._transport.codec import RuntimeCodec, is_valid_ss58_address, strip_option_opaque_metadata

__all__ = ["RuntimeCodec", "is_valid_ss58_address", "strip_option_opaque_metadata"]
