"""`run create` ends no run unasked, and restores what the owner's bucket has lost."""

import shutil
from dataclasses import replace

import pytest

from neurons.chain import ChainError
from neurons.common.errors import UserError
from neurons.owner import inventory, sizing
from neurons.owner.amend import AmendmentRequest, amended
from neurons.owner.publish import Publisher
from neurons.protocol.commitments import NO_DIGEST, Kind
from neurons.protocol.discovery import all_commitments
from neurons.protocol.documents import sign
from neurons.protocol.manifest import FinalDataSpec, ShardSpec
from neurons.protocol.run import Run
from neurons.runtime.status import read_status
from neurons.sandbox.subnet import OWNER
from neurons.storage import StoreError
from neurons.training import model
from tests.nodes.harness import LIMITS, Failing, Through
from tests.owner.world import World, planned
from tests.runtime.stage import Stage

SHORT = {"outer": {"k": 256, "steps": 2}}


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "buckets")


def path(world, key, name=OWNER):
    return world.folder / name / key


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def cut(file):
    file.write_bytes(file.read_bytes()[:-1])


def lose(file):
    file.unlink()


def amend(world, run, burn):
    """As from a machine with another --state-dir."""
    limits = sizing.ChainLimits(tempo_blocks=LIMITS.tempo_blocks)
    run = amended(run, AmendmentRequest(terms={"burn": burn}), world.key(OWNER), world.chain.head, limits)
    world.store(OWNER).write(run.paths.amendments, run.amendments.data)
    return run


def validate_from(world, run, name, *paths):
    """Another hotkey names its bucket on chain, and has copies of these objects there."""
    for key in paths:
        world.store(name).write(key, path(world, key).read_bytes())
    hello = run.commitment(Kind.HELLO, run.manifests.window(0), NO_DIGEST, f"folder:{name}")
    world.chain.commit(world.hotkey(name), hello, 10**6)
    world.chain.advance(3)


def refused(world, match, **options):
    chain = world.finder().chain
    world.chain.advance(3)
    before = files(world.folder), chain.commitments(chain.finalized())
    with pytest.raises(UserError, match=match):
        world.publish(**options)
    world.chain.advance(3)
    assert (files(world.folder), chain.commitments(chain.finalized())) == before


@pytest.fixture
def stage(tmp_path):
    """A run of two steps, with the owner as its validator and one miner, on their real drivers."""
    stage = Stage(tmp_path / "buckets")
    stage.run = stage.publish(replace=True, **SHORT).run
    for name in OWNER, "a":
        stage.start(name)
    yield stage
    stage.stop()


def reach(stage, step):
    for window in range(8):
        stage.until(stage.run.manifests.window(window).close + 3)
        if read_status(stage.finder().run(), stage.finder().chain, stage.store("a"))["step"] >= step:
            return
    pytest.fail(f"the run did not reach step {step}")


def test_a_run_is_replaced_unasked_only_when_it_is_known_to_have_finished(stage):
    reach(stage, 1)
    with pytest.raises(UserError, match=rf"end run tiny \({stage.run.paths.run}\).*step 1 of 2.*--replace"):
        stage.publish(name="next")
    reach(stage, 2)
    pointer = path(stage, stage.finder().pointer_key)
    whole = pointer.read_bytes()
    cut(pointer)
    with pytest.raises(UserError, match=r"may not have finished.*pointer.*--replace"):
        stage.publish(name="next")
    pointer.write_bytes(whole)
    assert stage.publish(name="next").replaced == stage.run.paths.run


@pytest.mark.parametrize("fault", ["none", "pointer", "manifest", "emptied", "forgotten", "moved", "gone"])
def test_another_file_changes_nothing_without_replace(world, fault):
    run, options = world.publish().run, {"name": "next"}
    if fault in ("pointer", "manifest"):
        lose(path(world, world.finder().pointer_key if fault == "pointer" else run.paths.manifest))
    if fault in ("emptied", "forgotten", "gone"):
        shutil.rmtree(world.folder / OWNER)
    if fault in ("manifest", "forgotten"):
        shutil.rmtree(world.state)
    if fault in ("moved", "gone"):
        options["bucket"] = world.store("elsewhere")
    refused(world, f"would end run.*{run.paths.run}.*--replace", **options)
    assert world.publish(replace=True, **options).run.id == world.finder().run().id != run.id


def test_a_new_owner_hotkey_does_not_end_a_run_that_validators_vote_on(world):
    world.chain.register(world.hotkey("v"), 1000)
    world.chain.advance(LIMITS.tempo_blocks + 3)
    run = world.publish().run
    vote = run.commitment(Kind.VOTE, run.manifests.window(0), NO_DIGEST, "folder:v")
    world.chain.commit(world.hotkey("v"), vote, 10**6)
    world.chain.commit(world.hotkey(OWNER), b"something else", 10**6)
    shutil.rmtree(world.folder)
    world.chain.advance(3)
    refused(world, f"would end run {run.paths.run}.*--replace", name="next")


@pytest.mark.parametrize("damage", [lose, cut])
def test_each_lost_file_is_noticed_and_restored(world, damage):
    run = world.publish().run
    paths, data, first = run.paths, run.manifest.data, run.manifest.first_model
    for key, name in {
        paths.shard(data.shards[-1].digest): "1 data shard",
        paths.shard(data.held_out.digest): "1 data shard",
        paths.tokenizer: "the tokenizer",
        paths.checkpoint_part(first, 0): "the first checkpoint",
        paths.checkpoint_index(first): "the first checkpoint",
        paths.amendments: "the amendments",
        paths.manifest: "the manifest",
        world.finder().pointer_key: "the pointer",
    }.items():
        whole = path(world, key).read_bytes()
        damage(path(world, key))
        if name not in ("the amendments", "the manifest", "the pointer"):
            assert inventory.by_reading(run, world.store("a")).names() == [name]
        again = world.publish()
        assert (again.run.id, again.written, again.is_new, again.committed) == (run.id, [name], False, False)
        assert name == "the pointer" or path(world, key).read_bytes() == whole
    assert world.finder().run().id == run.id
    assert inventory.by_reading(run, world.store("a")).names() == []


def test_a_stranger_needs_few_reads_and_the_owner_finds_every_loss(world):
    run = world.publish().run
    many = tuple(ShardSpec(digest=f"{number:064x}", sequences=1000) for number in range(100_000))
    final = FinalDataSpec(from_step=1, shards=many[-2:-1], held_out=many[-1])
    data = run.manifest.data.model_copy(update={"shards": many[:-2], "final": final})
    large = Run(replace(run.signed, doc=run.manifest.model_copy(update={"data": data})), run.address)
    reads = []
    counting = Through(world.store("a"), read=lambda real, *a, **k: reads.append(a) or real(*a, **k))
    lost = inventory.by_reading(large, counting).shards
    assert {many[0].digest, many[-2].digest, many[-1].digest} <= set(lost) and len(reads) < 300
    assert len(inventory.by_listing(large, world.store(OWNER)).shards) == 100_000


def test_an_emptied_bucket_gets_its_run_back_with_the_validators_amendments(stage):
    run = amend(stage, stage.run, 0.25)
    reach(stage, 1)
    shutil.rmtree(stage.folder / OWNER)
    shutil.rmtree(stage.state / "owner")  # which leaves only what the validator keeps on disk
    again = stage.publish(settle=False, **SHORT)
    assert (again.run.id, again.is_new, again.committed) == (run.id, False, False)
    assert stage.finder().run().amendments == run.amendments
    node = stage.nodes[OWNER]
    stage.until(run.manifests.window(node.window.number + 2).close)
    assert (stage.nodes[OWNER], node.global_model.head.applied) == (node, 2)


def test_the_latest_run_is_restored_though_the_chain_names_an_earlier_one(world):
    world.publish()
    second = world.publish(name="second", replace=True).run
    shutil.rmtree(world.folder / OWNER)
    refused(world, f"would end run second \\({second.paths.run}")
    assert world.publish(name="second").run.id == world.finder().run().id == second.id


def test_the_longest_amendments_come_back_from_another_validator(world):
    run = amend(world, world.publish().run, 0.25)
    validate_from(world, run, "a", run.paths.manifest, run.paths.amendments)
    shutil.rmtree(world.folder / OWNER)
    assert world.publish().run.amendments == world.finder().run().amendments == run.amendments
    shutil.rmtree(world.folder / OWNER)
    shutil.rmtree(world.state)
    assert world.publish().run.id == run.id and world.finder().run().amendments == run.amendments


def test_amendments_that_the_owner_did_not_sign_are_not_restored(world):
    run = world.publish().run
    longer = amend(world, run, 0.25).amendments.doc.model_copy(update={"owner": world.hotkey("a")})
    validate_from(world, run, "a")
    world.store("a").write(run.paths.amendments, sign(longer, world.key("a")).data)
    lose(path(world, run.paths.amendments))
    assert world.publish().run.amendments == run.amendments


@pytest.mark.parametrize("fault", ["no copy", "cut short"])
def test_no_empty_list_takes_the_place_of_lost_amendments(world, fault):
    file = path(world, amend(world, world.publish().run, 0.25).paths.amendments)
    if fault == "no copy":
        lose(file)
        shutil.rmtree(world.state)
    else:  # the copy in --state-dir is still the empty list
        cut(file)
    refused(world, r"amendments of run .* are lost.*--state-dir")


def test_amendments_that_cannot_be_read_just_now_are_not_written_over(world):
    run = amend(world, world.publish().run, 0.25)
    fault = Failing(lambda _, key: key == run.paths.amendments)
    with pytest.raises(StoreError):
        world.publish(Through(world.store(OWNER), read=fault))
    assert fault.fired and world.finder().run().amendments == run.amendments


def test_a_first_model_that_cannot_be_made_again_is_taken_from_a_validator(world):
    run, plan = world.publish().run, planned()
    first = run.manifest.first_model
    checkpoint = run.paths.checkpoint_index(first), run.paths.checkpoint_part(first, 0)
    other = replace(plan, first_model=lambda: model.seeded(plan.model, 99))
    publisher = Publisher(world.finder(OWNER), world.store(OWNER), world.key(OWNER), folder=world.state)
    with pytest.raises(UserError, match=r"differ from it only in the first model.*--replace"):
        publisher.publish(other)

    validate_from(world, run, "a", *checkpoint)
    lose(path(world, checkpoint[1]))
    restored = publisher.publish(other)
    assert (restored.run.id, restored.written) == (run.id, ["the first checkpoint"])
    assert inventory.by_reading(run, world.store("a")).names() == []

    for name in OWNER, "a":
        shutil.rmtree(world.folder / name)
    with pytest.raises(UserError, match=r"first checkpoint .* is lost.*Restored .*the pointer"):
        publisher.publish(other)
    assert world.finder().run().id == run.id


def test_a_run_moves_to_another_bucket_with_its_amendments_and_the_owners_vote(world):
    run = amend(world, world.publish().run, 0.25)
    vote = run.commitment(Kind.VOTE, run.manifests.window(3), "ab" * 32, "folder:owner")
    world.chain.commit(world.hotkey(OWNER), vote, 10**6)
    world.chain.advance(303)
    before = all_commitments(world.finder().chain, world.chain.head - 3)[world.hotkey(OWNER)]
    refusal = Failing(lambda *_: True, times=3, error=ChainError)
    assert world.publish(world.store("elsewhere"), chain={"commit": refusal}).committed
    after = all_commitments(world.finder().chain, world.finder().chain.finalized())[world.hotkey(OWNER)]
    assert (after, refusal.fired) == (replace(before, address="folder:elsewhere"), 3)
    found = world.finder().run()
    assert (found.id, found.address, found.amendments) == (run.id, "folder:elsewhere", run.amendments)
