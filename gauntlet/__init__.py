"""Gauntlet (arXiv 2505.21684): the rules that decide whose updates are gathered and who is paid.

Everything here is a function of its arguments, with no clock, network or hidden randomness, so anyone
can repeat a payout. An update is seen only through `scoring.Update` and `scoring.Model`.

    stage 1      `fast_checks`   every miner, every window: a verdict
    gather set   `gather`        by on-chain incentive, past the screen
    stage 2      `scoring`       a sample of miners: the loss before and after their update
    pay          `payout`        a policy folds the `evidence` into standings and weights
"""
