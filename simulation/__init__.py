"""The real miner and validator, in virtual time, among faults that all follow from one seed."""
