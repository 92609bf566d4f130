"""The processes, or ranks, over which one node's model is sharded. Without torchrun there is one.

Rank 0 is the node: it alone has the wallet, the chain and the bucket, and takes every decision. The other
ranks repeat its `@collective` calls on their own shards, so no two ranks can take different branches.
"""
