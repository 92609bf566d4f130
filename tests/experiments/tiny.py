from scripts.experiments.scale import Scale, llama

TINY = Scale(
    name="tiny",
    sizes=llama(320, 64, 1, 2, 64),
    sequence_length=8,
    steps=6,
    batch=8,
    warmup_steps=2,
    lr=4e-3,
    held_out=8,
    micro_batch=64,
    together=8,
)
