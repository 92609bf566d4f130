"""The parts of `SdkChain`: the connection to an endpoint, and the chain's own formats."""
