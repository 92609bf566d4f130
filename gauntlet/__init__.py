"""Gauntlet (arXiv 2505.21684): the rules that decide whose updates are gathered and who is paid.

Everything here is a function of its arguments, with no clock, network or hidden randomness, so anyone
can repeat a payout. An update is seen only through `loss_score.Update` and `loss_score.Model`.

    `fast_checks`   gives every miner a verdict in every window
    `selection`     chooses the top G miners, whose updates make the outer step
    `loss_score`    measures the loss before and after the updates of a sample of miners
    `ratings`       turns those LossScores into OpenSkill ratings
    `audit`         draws the windows that a validator does again, and judges the result
    `payout`        folds a window's `evidence` into standings and weights, by one of the `policies`
"""
