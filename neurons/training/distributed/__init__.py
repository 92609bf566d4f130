"""One node on many devices, under torchrun, with its model sharded by FSDP2.

Rank 0 is the node: it alone has the wallet, the chain and the bucket, and takes every decision. The other
ranks repeat its calls on their own shards. So no two ranks can take different branches.
"""
