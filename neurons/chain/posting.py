"""Getting our commitment on chain by its deadline, through outages and rate limits."""

from collections.abc import Iterator
from contextlib import suppress

from loguru import logger

from neurons.chain import Chain, ChainError


def post(chain: Chain, data: bytes, expires: int) -> Iterator[int]:
    """Commit `data` in a block no later than `expires`, and read it back. Raises ChainError if that fails.

    After a failed try it yields the next block to become final, and then tries again. Each try reads our
    slot first, because a write whose answer was lost may have landed, and a second would spend the budget.
    """
    awaited = 0
    accepted = False  # whether the chain reported our write in a block, and no read has shown otherwise
    failure: ChainError | None = None
    while True:
        try:
            if _holds(chain, data):
                return
            accepted = False
            if failure and chain.head() >= expires:
                break
            chain.commit(data, expires)
            accepted = True
            if _holds(chain, data):
                return
            accepted = False
            raise ChainError("the chain accepted the commitment, but our slot does not hold it")
        except ChainError as error:
            message = f"Our commitment is not confirmed; trying until block {expires:,}: {str(error)!a}"
            logger.log("DEBUG" if failure else "WARNING", message)
            failure = error
        # While the chain cannot be read, we count the blocks that we have waited for.
        with suppress(ChainError):
            awaited = max(awaited, chain.finalized())
        awaited += 1
        if awaited > expires:
            break
        yield awaited
    if not accepted:
        raise ChainError(f"the commitment was not on chain by block {expires:,}: {failure}")


def _holds(chain: Chain, data: bytes) -> bool:
    slot = chain.own_commitment()
    return slot is not None and slot.data == data
